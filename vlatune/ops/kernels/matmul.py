"""Matrix product kernels, each fused with the operation that follows it (its "epilogue")."""

import triton
import triton.language as tl

from vlatune.ops.kernels.common import (
    LINE_BYTES,
    activation,
    prefetch,
    rope_row,
    rotate_pairs,
    wait_for_inputs,
)

ROW_BLOCKS_PER_GROUP = tl.constexpr(16)
PRECISION = tl.constexpr("tf32x3")  # three TF32 products give a float32 layer its full precision


@triton.jit(do_not_specialize=["rows", "tokens", "rows_per_table"])
def matmul(
    x_ptr: tl.tensor,  # [rows, INPUTS]
    weight_ptr: tl.tensor,  # [OUTPUTS, INPUTS]
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,  # [SPLITS, rows, OUTPUTS], or half as wide for the "gated" epilogue
    cos_ptr: tl.tensor,  # the RoPE tables, for the "rope" epilogue
    sin_ptr: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,  # tokens per sequence
    rows_per_table: tl.tensor,  # see `rope_row`
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PAIR_GAP: tl.constexpr,
    ROTATED_HEADS: tl.constexpr,  # the query and key heads; the value heads follow them
    BLOCK_M: tl.constexpr,  # rows per program
    BLOCK_N: tl.constexpr,  # output columns per program
    BLOCK_K: tl.constexpr,  # inputs per iteration
    SPLITS: tl.constexpr,
    PREFETCH_LINES: tl.constexpr,  # cache lines to prefetch per row of the weight
    OVERLAP: tl.constexpr,
) -> None:
    """Compute x @ weight.T + bias for few rows, where reading the weight is most of the cost.

    The "rope" and "gated" epilogues combine pairs of columns that are PAIR_GAP apart, so a tile
    gathers both columns of each pair. A product with few outputs also splits its inputs among
    SPLITS programs, so that every multiprocessor has work. Each split writes its own partial sum.
    """
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_row = (row < rows)[:, None]
    tile_column = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    if PAIR_GAP > 0:
        tile_column = tl.minimum(tile_column, OUTPUTS - 1)
        column = _first_of_pair(tile_column // 2, PAIR_GAP) + tile_column % 2 * PAIR_GAP
    else:
        column = tl.minimum(tile_column, OUTPUTS - 1)

    SPAN: tl.constexpr = (INPUTS + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS) * BLOCK_K
    split = tl.program_id(2)
    k = split * SPAN + tl.arange(0, BLOCK_K)[None, :]
    weight_ptr += column[:, None] * INPUTS
    x_ptr += row[:, None].to(tl.int64) * INPUTS

    accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + column).to(tl.float32) * (split == 0).to(tl.float32)
    if SPAN == BLOCK_K:  # one block holds all of this program's weights: load them before the wait
        weight = _load_weight(weight_ptr, k, INPUTS, SPAN * SPLITS)
    elif PREFETCH_LINES > 0:
        LINE: tl.constexpr = LINE_BYTES * 8 // weight_ptr.dtype.element_ty.primitive_bitwidth
        line = tl.minimum(tl.arange(0, PREFETCH_LINES) * LINE, SPAN - 1)
        prefetch(weight_ptr + tl.minimum(split * SPAN + line, INPUTS - 1)[None, :])
    wait_for_inputs(OVERLAP)

    pair = tl.program_id(1) * (BLOCK_N // 2) + tl.arange(0, BLOCK_N // 2)[None, :]
    if EPILOGUE == "rope":
        angle = rope_row(row, tokens, rows_per_table)[:, None] * PAIR_GAP + pair % PAIR_GAP
        is_rotated = is_row & (pair < ROTATED_HEADS * PAIR_GAP)
        cos = tl.load(cos_ptr + angle, is_rotated, 1.0)
        sin = tl.load(sin_ptr + angle, is_rotated, 0.0)
    if SPAN == BLOCK_K:
        x = tl.load(x_ptr + k, is_row & (k < INPUTS), 0.0)
        accumulator = tl.dot(x, weight.T, accumulator, input_precision=PRECISION)
    else:
        for start in range(0, SPAN, BLOCK_K):
            weight = _load_weight(weight_ptr, start + k, INPUTS, SPAN * SPLITS)
            is_input = is_row if SPAN * SPLITS == INPUTS else is_row & (start + k < INPUTS)
            x = tl.load(x_ptr + start + k, is_input, 0.0)
            accumulator = tl.dot(x, weight.T, accumulator, input_precision=PRECISION)
    if bias_ptr is not None:
        accumulator += bias[None, :]

    out_row = (split * rows + row)[:, None].to(tl.int64)
    if PAIR_GAP > 0:
        first, second = tl.split(accumulator.reshape(BLOCK_M, BLOCK_N // 2, 2))
        is_pair = is_row & (pair < OUTPUTS // 2)
        if EPILOGUE == "gated":
            gated = activation(first, ACTIVATION) * second
            tl.store(out_ptr + out_row * PAIR_GAP + pair, gated, is_pair)
        else:
            first, second = rotate_pairs(first, second, cos, sin)
            out_ptr += out_row * OUTPUTS + _first_of_pair(pair, PAIR_GAP)
            tl.store(out_ptr, first, is_pair)
            tl.store(out_ptr + PAIR_GAP, second, is_pair)
    else:
        out_ptr += out_row * OUTPUTS + tile_column[None, :]
        tl.store(
            out_ptr, activation(accumulator, ACTIVATION), is_row & (tile_column < OUTPUTS)[None, :]
        )


@triton.jit
def _first_of_pair(pair: tl.tensor, GAP: tl.constexpr) -> tl.tensor:
    """Return the first column of each numbered pair. The second column is GAP further on."""
    return pair // GAP * (2 * GAP) + pair % GAP


@triton.jit
def _load_weight(
    row_ptr: tl.tensor, k: tl.tensor, INPUTS: tl.constexpr, PADDED_INPUTS: tl.constexpr
) -> tl.tensor:
    """Load columns `k` of the weight. Mask the load only if the blocks run past the last column."""
    if INPUTS == PADDED_INPUTS:
        weight = tl.load(row_ptr + k)
    else:
        weight = tl.load(row_ptr + k, k < INPUTS, 0.0)
    return weight


@triton.jit(do_not_specialize=["rows"])
def streamed_matmul(
    x_desc: tl.tensor_descriptor,  # [rows, INPUTS]
    weight_desc: tl.tensor_descriptor,  # [1, OUTPUTS, INPUTS], or [2, OUTPUTS, INPUTS] if GATED
    bias_ptr: tl.tensor,
    out_desc: tl.tensor_descriptor,  # [rows, OUTPUTS]
    rows: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PROGRAMS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Compute x @ weight.T + bias for many rows, where arithmetic is most of the cost.

    This is a persistent kernel: each of its PROGRAMS programs works through many tiles, which
    Hopper's Tensor Memory Accelerator (TMA) loads and stores.
    """
    COLUMNS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    COLUMN_BLOCKS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    row_blocks = tl.cdiv(rows, BLOCK_M)
    wait_for_inputs(OVERLAP)
    # The epilogue has its own tile counter, so that it can overlap with the next tile's loads.
    finished_tile = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), row_blocks * COLUMN_BLOCKS, PROGRAMS, flatten=True):
        row_block, column_block = _tile_position(tile, row_blocks, COLUMN_BLOCKS)
        accumulator = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for block in range((INPUTS + BLOCK_K - 1) // BLOCK_K):
            x = x_desc.load([row_block * BLOCK_M, block * BLOCK_K])
            weight = weight_desc.load([0, column_block * COLUMNS, block * BLOCK_K])
            accumulator = tl.dot(x, weight.reshape(BLOCK_N, BLOCK_K).T, accumulator)

        finished_tile += PROGRAMS
        row_block, column_block = _tile_position(finished_tile, row_blocks, COLUMN_BLOCKS)
        if GATED:
            gate, up = tl.split(accumulator.reshape(BLOCK_M, 2, COLUMNS).permute(0, 2, 1))
            out = activation(gate, ACTIVATION) * up
        else:
            if bias_ptr is not None:
                column = column_block * COLUMNS + tl.arange(0, COLUMNS)
                accumulator += tl.load(bias_ptr + column, column < OUTPUTS, 0.0).to(tl.float32)[
                    None, :
                ]
            out = activation(accumulator, ACTIVATION)
        out_desc.store([row_block * BLOCK_M, column_block * COLUMNS], out.to(out_desc.dtype))


@triton.jit
def _tile_position(tile: tl.tensor, row_blocks: tl.tensor, COLUMN_BLOCKS: tl.constexpr) -> tl.tuple:
    """Return the row block and the column block of a numbered tile.

    Tiles that run at the same time form a near square, so that they share lines of the L2 cache.
    """
    tiles_per_group = ROW_BLOCKS_PER_GROUP * COLUMN_BLOCKS
    first_row_block = tile // tiles_per_group * ROW_BLOCKS_PER_GROUP
    group_rows = tl.minimum(row_blocks - first_row_block, ROW_BLOCKS_PER_GROUP)
    index_in_group = tile % tiles_per_group
    return first_row_block + index_in_group % group_rows, index_in_group // group_rows

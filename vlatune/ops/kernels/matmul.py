"""Matrix products with the operation after them fused in."""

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
PRECISION = tl.constexpr("tf32x3")  # for float32 layers: three products give all their bits


@triton.jit(do_not_specialize=["rows", "tokens", "rows_per_table"])
def matmul(
    x_ptr: tl.tensor,  # [rows, INPUTS]
    weight_ptr: tl.tensor,  # [OUTPUTS, INPUTS]
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    rows: tl.tensor,
    tokens: tl.tensor,
    rows_per_table: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PAIR_GAP: tl.constexpr,
    ROTATED_HEADS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLITS: tl.constexpr,
    PREFETCH_LINES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """x times the transposed weight, for few rows, where reading the weight is most of the cost.

    The "rope" and "gated" epilogues combine pairs of columns that lie PAIR_GAP apart, so a tile
    gathers both columns of each pair. A narrow product also splits its inputs among SPLITS
    programs, so that every multiprocessor has work. Each writes its own partial sum.
    """
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    is_row = (row < rows)[:, None]
    place = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    if PAIR_GAP > 0:
        place = tl.minimum(place, OUTPUTS - 1)
        column = _first_of_pair(place // 2, PAIR_GAP) + place % 2 * PAIR_GAP
    else:
        column = tl.minimum(place, OUTPUTS - 1)

    SPAN: tl.constexpr = (INPUTS + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS) * BLOCK_K
    split = tl.program_id(2)
    k = split * SPAN + tl.arange(0, BLOCK_K)[None, :]
    weight_ptr += column[:, None] * INPUTS
    x_ptr += row[:, None].to(tl.int64) * INPUTS

    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + column).to(tl.float32) * (split == 0).to(tl.float32)
    if SPAN == BLOCK_K:  # one block holds all this program's weights, so they need not wait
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
        total = tl.dot(x, weight.T, total, input_precision=PRECISION)
    else:
        for start in range(0, SPAN, BLOCK_K):
            weight = _load_weight(weight_ptr, start + k, INPUTS, SPAN * SPLITS)
            is_input = is_row if SPAN * SPLITS == INPUTS else is_row & (start + k < INPUTS)
            x = tl.load(x_ptr + start + k, is_input, 0.0)
            total = tl.dot(x, weight.T, total, input_precision=PRECISION)
    if bias_ptr is not None:
        total += bias[None, :]

    out_row = (split * rows + row)[:, None].to(tl.int64)
    if PAIR_GAP > 0:
        first, second = tl.split(total.reshape(BLOCK_M, BLOCK_N // 2, 2))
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
        out_ptr += out_row * OUTPUTS + place[None, :]
        tl.store(out_ptr, activation(total, ACTIVATION), is_row & (place < OUTPUTS)[None, :])


@triton.jit
def _first_of_pair(pair: tl.tensor, GAP: tl.constexpr) -> tl.tensor:
    return pair // GAP * (2 * GAP) + pair % GAP


@triton.jit
def _load_weight(
    row_ptr: tl.tensor, k: tl.tensor, INPUTS: tl.constexpr, PADDED_INPUTS: tl.constexpr
) -> tl.tensor:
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
    """The same product for many rows, where arithmetic is most of the cost.

    Hopper's copy engine moves the tiles, and each program works through many of them.
    """
    COLUMNS: tl.constexpr = BLOCK_N // 2 if GATED else BLOCK_N
    COLUMN_BLOCKS: tl.constexpr = (OUTPUTS + COLUMNS - 1) // COLUMNS
    row_blocks = tl.cdiv(rows, BLOCK_M)
    wait_for_inputs(OVERLAP)
    # The epilogue counts its tiles apart, so that it can overlap the next tile's loads.
    finished_tile = tl.program_id(0) - PROGRAMS
    for tile in tl.range(tl.program_id(0), row_blocks * COLUMN_BLOCKS, PROGRAMS, flatten=True):
        row_block, column_block = _place_tile(tile, row_blocks, COLUMN_BLOCKS)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for block in range((INPUTS + BLOCK_K - 1) // BLOCK_K):
            x = x_desc.load([row_block * BLOCK_M, block * BLOCK_K])
            weight = weight_desc.load([0, column_block * COLUMNS, block * BLOCK_K])
            total = tl.dot(x, weight.reshape(BLOCK_N, BLOCK_K).T, total)

        finished_tile += PROGRAMS
        row_block, column_block = _place_tile(finished_tile, row_blocks, COLUMN_BLOCKS)
        if GATED:
            gate, up = tl.split(total.reshape(BLOCK_M, 2, COLUMNS).permute(0, 2, 1))
            out = activation(gate, ACTIVATION) * up
        else:
            if bias_ptr is not None:
                column = column_block * COLUMNS + tl.arange(0, COLUMNS)
                total += tl.load(bias_ptr + column, column < OUTPUTS, 0.0).to(tl.float32)[None, :]
            out = activation(total, ACTIVATION)
        out_desc.store([row_block * BLOCK_M, column_block * COLUMNS], out.to(out_desc.dtype))


@triton.jit
def _place_tile(tile: tl.tensor, row_blocks: tl.tensor, COLUMN_BLOCKS: tl.constexpr) -> tl.tuple:
    """Tiles that run together form a near square, so that they share lines of the L2 cache."""
    tiles_per_group = ROW_BLOCKS_PER_GROUP * COLUMN_BLOCKS
    first_row_block = tile // tiles_per_group * ROW_BLOCKS_PER_GROUP
    height = tl.minimum(row_blocks - first_row_block, ROW_BLOCKS_PER_GROUP)
    within = tile % tiles_per_group
    return first_row_block + within % height, within // height

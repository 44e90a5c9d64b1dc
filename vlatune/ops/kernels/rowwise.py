"""Kernels that make one pass over each token: norms, RoPE, activations and FP8 scaling."""

import triton
import triton.language as tl

from vlatune.ops import float8
from vlatune.ops.kernels.common import (
    activation,
    prefetch,
    rope_row,
    rotate_pairs,
    wait_for_inputs,
)

FLOAT8_MAX = tl.constexpr(float8.FLOAT8_MAX)
MIN_ROW_MAGNITUDE = tl.constexpr(float8.MIN_ROW_MAGNITUDE)


@triton.jit
def add_and_norm(
    x_ptr: tl.tensor,  # [rows, WIDTH]
    update_ptr: tl.tensor,  # [SPLITS, rows, WIDTH]: the partial sums of a product
    gate_ptr: tl.tensor,
    scale_ptr: tl.tensor,
    shift_ptr: tl.tensor,
    sum_ptr: tl.tensor,
    normed_ptr: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    SPLITS: tl.constexpr,
    CENTERED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add gate · update to one row of x, and write both the sum and its normalized copy.

    The norm is a layer norm if CENTERED, and otherwise an RMS norm. SPLITS is 0 if there is no
    update, and then the sum is not written.
    """
    column = tl.arange(0, BLOCK)
    is_column = column < WIDTH
    offset = tl.program_id(0).to(tl.int64) * WIDTH + column
    if OVERLAP != "none" and tl.program_id(0) == 0:
        _prefetch_vector(gate_ptr, WIDTH, BLOCK)
        _prefetch_vector(scale_ptr, WIDTH, BLOCK)
        _prefetch_vector(shift_ptr, WIDTH, BLOCK)
    wait_for_inputs(OVERLAP)

    # All loads come first, so that they are in flight together.
    gate = 1.0 if gate_ptr is None else tl.load(gate_ptr + column, is_column, 0.0)
    scale = 1.0 if scale_ptr is None else tl.load(scale_ptr + column, is_column, 0.0)
    shift = 0.0 if shift_ptr is None else tl.load(shift_ptr + column, is_column, 0.0)
    x = tl.load(x_ptr + offset, is_column, 0.0)
    if SPLITS > 0:
        update = tl.zeros((BLOCK,), tl.float32)
        for split in tl.static_range(SPLITS):
            split_offset = split * tl.num_programs(0) * WIDTH
            update += tl.load(update_ptr + split_offset + offset, is_column, 0.0).to(tl.float32)
        x += gate * update
        tl.store(sum_ptr + offset, x, is_column)
    if CENTERED:
        x = tl.where(is_column, x - tl.sum(x) / WIDTH, 0.0)
    normed = x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(normed_ptr + offset, normed * scale + shift, is_column)


@triton.jit
def _prefetch_vector(ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> None:
    """Prefetch a float32 vector [WIDTH] into the L2 cache, unless `ptr` is None."""
    if ptr is not None:
        prefetch(ptr + tl.minimum(tl.arange(0, BLOCK // 8) * 8, WIDTH - 1))


@triton.jit(do_not_specialize=["tokens", "rows_per_table"])
def rope(
    qkv_ptr: tl.tensor,  # [rows, QUERY_HEADS + 2 · KEY_HEADS, 2 · HALF]
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    scale_ptr: tl.tensor,  # [QUERY_HEADS + KEY_HEADS, 2 · HALF], for an RMS norm of each head
    query_ptr: tl.tensor,
    key_value_ptr: tl.tensor,  # a separate tensor, so a KV cache does not keep the queries alive
    eps: tl.tensor,
    tokens: tl.tensor,
    rows_per_table: tl.tensor,
    QUERY_HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Apply RoPE to one token's query and key heads, and copy its value heads unchanged.

    HALF is half the head dimension. If `scale_ptr` is given, each query and key head is
    RMS-normalized first.
    """
    HEADS: tl.constexpr = QUERY_HEADS + 2 * KEY_HEADS
    row = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, BLOCK_HEADS)[:, None]
    pair = tl.arange(0, BLOCK_HALF)[None, :]
    offset_in_row = head * (2 * HALF) + pair
    in_bounds = (head < HEADS) & (pair < HALF)
    is_rotated = head < QUERY_HEADS + KEY_HEADS
    wait_for_inputs(OVERLAP)

    angle = rope_row(row, tokens, rows_per_table) * HALF + pair
    cos = tl.where(is_rotated, tl.load(cos_ptr + angle, pair < HALF, 1.0), 1.0)
    sin = tl.where(is_rotated, tl.load(sin_ptr + angle, pair < HALF, 0.0), 0.0)
    qkv_ptr += row * (HEADS * 2 * HALF) + offset_in_row
    first = tl.load(qkv_ptr, in_bounds, 0.0).to(tl.float32)
    second = tl.load(qkv_ptr + HALF, in_bounds, 0.0).to(tl.float32)
    if scale_ptr is not None:
        mean_square = tl.sum(first * first + second * second, 1, keep_dims=True) / (2 * HALF)
        factor = tl.where(is_rotated, tl.rsqrt(mean_square + eps), 1.0)
        first *= factor * tl.load(scale_ptr + offset_in_row, in_bounds & is_rotated, 1.0)
        second *= factor * tl.load(scale_ptr + offset_in_row + HALF, in_bounds & is_rotated, 1.0)
    first, second = rotate_pairs(first, second, cos, sin)

    query_ptr += row * (QUERY_HEADS * 2 * HALF) + offset_in_row
    key_value_ptr += (row * 2 * KEY_HEADS - QUERY_HEADS) * (2 * HALF) + offset_in_row
    tl.store(query_ptr, first, in_bounds & (head < QUERY_HEADS))
    tl.store(query_ptr + HALF, second, in_bounds & (head < QUERY_HEADS))
    tl.store(key_value_ptr, first, in_bounds & (head >= QUERY_HEADS))
    tl.store(key_value_ptr + HALF, second, in_bounds & (head >= QUERY_HEADS))


@triton.jit
def activate(
    x_ptr: tl.tensor,  # [rows, WIDTH], or [rows, 2 · WIDTH] if GATED
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,  # [rows], or None
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Apply an activation to one block of a row, and if GATED multiply by the row's second half.

    If `scales_ptr` is given, also quantize the result to FP8 and write each row's scale there.
    BLOCK must then cover the whole row.
    """
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_column = column < WIDTH
    x_ptr += row * (2 * WIDTH if GATED else WIDTH) + column
    wait_for_inputs(OVERLAP)

    out = activation(tl.load(x_ptr, is_column, 0.0).to(tl.float32), ACTIVATION)
    if GATED:
        out *= tl.load(x_ptr + WIDTH, is_column, 0.0).to(tl.float32)
    if scales_ptr is not None:
        scale = tl.maximum(tl.max(tl.abs(out)), MIN_ROW_MAGNITUDE) / FLOAT8_MAX
        tl.store(scales_ptr + row, scale)
        out /= scale
    tl.store(out_ptr + row * WIDTH + column, out, is_column)

"""Pieces that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LINE_BYTES = tl.constexpr(128)  # of the L2 cache


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """With dependent launch, the code above this call runs while earlier kernels still work.

    That code may read weights and may prefetch anything. It must read no activation, and write
    nothing. The next kernel may start "early", which is at once, or "late", which is when this
    kernel's own inputs are ready.
    """
    if OVERLAP == "early":
        gdc_launch_dependents()
        gdc_wait()
    elif OVERLAP == "late":
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start moving the lines at these addresses into the L2 cache."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )


@triton.jit
def activation(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    if NAME == "gelu":  # the tanh approximation, since 1 + tanh(y) = 2 · sigmoid(2y)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "silu":
        x = x * tl.sigmoid(x)
    return x


@triton.jit
def rotate_pairs(first: tl.tensor, second: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def rope_row(row: tl.tensor, tokens: tl.tensor, rows_per_table: tl.tensor) -> tl.tensor:
    """The row of RoPE's tables for a row of activations. Samples share their observation's."""
    return row // rows_per_table * tokens + row % tokens

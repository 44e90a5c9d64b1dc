"""Triton helper functions that several kernels share."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

LINE_BYTES = tl.constexpr(128)  # the size of one line of the GPU's L2 cache


@triton.jit
def wait_for_inputs(OVERLAP: tl.constexpr) -> None:
    """Wait until earlier kernels have written this kernel's inputs, and let the next one start.

    With CUDA's programmatic dependent launch, the code before this call runs while earlier kernels
    are still working. That code may read weights and may prefetch anything, but it must not read
    activations or write to memory.

    OVERLAP says when the next kernel may start: at once ("early"), or when this kernel's inputs
    are ready ("late"). With "none", dependent launch is off and this function does nothing.
    """
    if OVERLAP == "early":
        gdc_launch_dependents()
        gdc_wait()
    elif OVERLAP == "late":
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(pointers: tl.tensor) -> None:
    """Start loading the cache lines at these addresses into the L2 cache, without waiting."""
    tl.inline_asm_elementwise(
        "prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [pointers], tl.int32, False, 1
    )


@triton.jit
def activation(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """Apply the activation called NAME: "gelu", "silu", or None for no activation."""
    if NAME == "gelu":  # the tanh approximation, since 1 + tanh(y) = 2 · sigmoid(2y)
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif NAME == "silu":
        x = x * tl.sigmoid(x)
    return x


@triton.jit
def rotate_pairs(first: tl.tensor, second: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tuple:
    """Rotate each pair (first, second) by its angle, as a rotary position embedding does."""
    return first * cos - second * sin, second * cos + first * sin


@triton.jit
def rope_row(row: tl.tensor, tokens: tl.tensor, rows_per_table: tl.tensor) -> tl.tensor:
    """Return the row of the RoPE tables that belongs to a row of activations.

    The samples of one observation take `rows_per_table` consecutive rows, and share one table.
    """
    return row // rows_per_table * tokens + row % tokens

"""Compile the fused kernels for any card, with no GPU."""

from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget


def pretend_to_have(capability):
    """Make Triton compile for a GPU of this compute capability, such as 90.

    Triton caches kernels by device, so the capability also serves as the device number.
    """
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: target,
    )
    triton.runtime.driver.set_active(driver)


def compile_launch(launch):
    """Return the compiled kernel. Its tensors may be on the meta device."""
    return launch.kernel.run(*launch.arguments, grid=launch.grid, warmup=True, **launch.options)

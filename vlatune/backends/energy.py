"""Measures a GPU's energy use with NVML's counter, which includes the whole GPU's idle draw."""

import contextlib
import time
from collections.abc import Callable

import torch

MEASUREMENT_SECONDS = 1.0  # the counter is updated only about ten times per second


def joules_per_call(call: Callable[[], object], device: str | torch.device) -> float | None:
    """Repeat `call` back to back, and return the GPU's mean energy per call in joules.

    Return None if the device has no energy counter, or if the counter did not move.
    """
    if torch.device(device).type != "cuda":
        return None
    import pynvml

    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        # Find the GPU by UUID: $CUDA_VISIBLE_DEVICES renumbers GPUs for torch, but not for NVML.
        uuid = torch.cuda.get_device_properties(device).uuid
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        millijoules_before = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu)
        deadline = time.monotonic() + MEASUREMENT_SECONDS
        num_calls = 0
        while time.monotonic() < deadline:
            call()
            num_calls += 1
        millijoules = pynvml.nvmlDeviceGetTotalEnergyConsumption(gpu) - millijoules_before
        if millijoules:
            return millijoules / 1000 / num_calls
    return None

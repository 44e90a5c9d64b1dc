"""A GPU's energy, from NVML's counter. It is the whole card's, idle draw included."""

import contextlib
import time
from collections.abc import Callable

import torch

SECONDS = 1.0  # the counter moves only every tenth of a second or so


def joules_per_call(call: Callable[[], object], device: str | torch.device) -> float | None:
    """Over calls made back to back. None where there is no such counter."""
    if torch.device(device).type != "cuda":
        return None
    import pynvml

    with contextlib.suppress(pynvml.NVMLError), contextlib.ExitStack() as stack:
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        # By its UUID, since $CUDA_VISIBLE_DEVICES renumbers the cards for torch and not for NVML.
        uuid = torch.cuda.get_device_properties(device).uuid
        card = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        before, end, count = (
            pynvml.nvmlDeviceGetTotalEnergyConsumption(card),
            time.monotonic() + SECONDS,
            0,
        )
        while time.monotonic() < end:
            call()
            count += 1
        return (pynvml.nvmlDeviceGetTotalEnergyConsumption(card) - before) / 1000 / count or None
    return None

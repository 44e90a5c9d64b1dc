"""Where a policy runs, and at what precision."""

import numpy as np
import torch
from torch import Tensor

from vlatune.errors import InputError, match_choice
from vlatune.ops.float8 import FLOAT8
from vlatune.ops.tiles import Gpu
from vlatune.spec import Array

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": FLOAT8}


def pick_device(name: str | torch.device) -> torch.device:
    """The device called `name`, if this machine has it."""
    if str(name).strip().lower() == "cpu":  # looking for a GPU takes time
        return torch.device("cpu")
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = ["cpu", *(["cuda", *gpus] if gpus else []), *(["mps"] * torch.mps.is_available())]
    if (chosen := str(name).strip().lower()) not in present:
        raise InputError(f"This machine has no device {name!r}. Choose from: {', '.join(present)}.")
    return torch.device(chosen)


def pick_dtype(name: str) -> torch.dtype:
    return DTYPES[match_choice("dtype", name, DTYPES)]


def vla_dtype(device: torch.device, asked: torch.dtype | None) -> torch.dtype:
    """A VLA's precision. By default it is bf16 wherever the hardware has that."""
    gpu = Gpu.of(device) if device.type == "cuda" else None
    if asked == FLOAT8 and not (gpu and gpu.has_fp8):
        raise InputError(
            f"fp8 needs a GPU with FP8 tensor cores, such as an RTX 4090 or an H100, and this is "
            f"{device_name(device)}. Leave out --dtype."
        )
    has_bf16 = gpu.has_bf16 if gpu else device.type != "cpu"
    return asked or (torch.bfloat16 if has_bf16 else torch.float32)


def dtype_name(dtype: torch.dtype) -> str:
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype))


def device_name(device: str | torch.device) -> str:
    kind = torch.device(device).type
    return torch.cuda.get_device_name(device) if kind == "cuda" else kind


def to_tensor(values: Array, device: torch.device) -> Tensor:
    """To CUDA it goes through pinned memory, so that the host need not wait for the copy."""
    dtype = torch.from_numpy(np.empty(0, values.dtype)).dtype
    host = torch.empty(values.shape, dtype=dtype, pin_memory=device.type == "cuda")
    host.numpy()[:] = values
    return host.to(device, non_blocking=device.type == "cuda")

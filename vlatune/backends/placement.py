"""Chooses the device and the dtype that a policy runs with, and copies arrays to that device."""

import numpy as np
import torch
from torch import Tensor

from vlatune.arrays import Array
from vlatune.errors import InputError, match_choice
from vlatune.ops.float8 import FLOAT8
from vlatune.ops.tiles import Gpu

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp8": FLOAT8}


def pick_device(name: str | torch.device) -> torch.device:
    """Return the device called `name`, or raise an InputError if this machine lacks it."""
    requested = str(name).strip().lower()
    if requested == "cpu":  # skip the search for GPUs, which is slow
        return torch.device("cpu")
    available = ["cpu"]
    num_gpus = torch.cuda.device_count()
    if num_gpus:
        available.append("cuda")
        available.extend(f"cuda:{index}" for index in range(num_gpus))
    if torch.mps.is_available():
        available.append("mps")
    if requested not in available:
        raise InputError(
            f"This machine has no device {name!r}. Choose from: {', '.join(available)}."
        )
    return torch.device(requested)


def pick_dtype(name: str) -> torch.dtype:
    """Return the torch dtype for a --dtype value: fp32, bf16 or fp8."""
    return DTYPES[match_choice("dtype", name, DTYPES)]


def vla_dtype(device: torch.device, requested: torch.dtype | None) -> torch.dtype:
    """Return the dtype to run a VLA in: `requested`, or by default bf16 if the device has it."""
    gpu = Gpu.of(device) if device.type == "cuda" else None
    if requested == FLOAT8 and not (gpu and gpu.has_fp8):
        raise InputError(
            f"fp8 needs a GPU with FP8 tensor cores, such as an RTX 4090 or an H100, and this is "
            f"{device_name(device)}. Leave out --dtype."
        )
    has_bf16 = gpu.has_bf16 if gpu else device.type != "cpu"
    return requested or (torch.bfloat16 if has_bf16 else torch.float32)


def dtype_name(dtype: torch.dtype) -> str:
    """Return the --dtype value for a torch dtype, or torch's own name if there is none."""
    names = {known_dtype: name for name, known_dtype in DTYPES.items()}
    return names.get(dtype, str(dtype))


def device_name(device: str | torch.device) -> str:
    """Return a CUDA GPU's model name, or the type of any other device, such as "cpu"."""
    kind = torch.device(device).type
    return torch.cuda.get_device_name(device) if kind == "cuda" else kind


def to_tensor(values: Array, device: torch.device) -> Tensor:
    """Copy an array to `device`. A copy to CUDA uses pinned memory, so the host need not wait."""
    dtype = torch.from_numpy(np.empty(0, values.dtype)).dtype
    host_tensor = torch.empty(values.shape, dtype=dtype, pin_memory=device.type == "cuda")
    host_tensor.numpy()[:] = values
    return host_tensor.to(device, non_blocking=device.type == "cuda")

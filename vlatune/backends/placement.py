"""Where a policy runs, and at what precision."""

import torch

from vlatune.errors import InputError, choose

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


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
    return DTYPES[choose("dtype", name, DTYPES)]


def dtype_name(dtype: torch.dtype) -> str:
    return next((name for name, known in DTYPES.items() if known == dtype), str(dtype))


def device_name(device: str | torch.device) -> str:
    kind = torch.device(device).type
    return torch.cuda.get_device_name(device) if kind == "cuda" else kind

"""Layers made straight from a checkpoint's tensors, so that nothing random is ever built.

Only the matrices of the big transformers take the low precision. Norms, residual streams, and the
small layers at either end stay in float32.
"""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vlatune.checkpoints.weights import Weights

ALIGNMENT = 64  # bytes, as torch aligns its own


class Sizes(NamedTuple):
    """What a VLA's preprocessing must know of its network."""

    horizon: int  # of the noise
    action_dim: int
    vocabulary: int
    image_size: int = 0  # pi's
    is_pi05: bool = False
    patch: int = 0  # GR00T's: a patch's side in pixels, and a token's in patches
    merge: int = 0
    vision_heads: int = 0
    image_token: int = 0
    time_buckets: int = 0


class VlaNetwork(nn.Module):
    """`encode` and `velocity` take what is batch first by position, and the rest by keyword."""

    sizes: Sizes
    device: torch.device
    dtype: torch.dtype
    skipped: int  # tensors of the checkpoint

    def describe(self) -> str:
        count = sum(weight.numel() for weight in self.parameters())
        size = sum(weight.nbytes for weight in self.parameters())
        return (
            f"all present: {count / 1e6:,.1f} M parameters in {size / 1e9:.2f} GB, "
            f"and {self.skipped} tensors skipped as unused"
        )


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def linear_from(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(1, 1, bias=bias is not None, device="meta")
    layer.out_features, layer.in_features = weight.shape
    layer.weight = frozen(weight.contiguous())
    if bias is not None:
        layer.bias = frozen(bias)
    return layer


def precision(device: torch.device, dtype: torch.dtype) -> Any:
    """Within this, float32 activations meet the low-precision matrices."""
    return (
        contextlib.nullcontext() if dtype == torch.float32 else torch.autocast(device.type, dtype)
    )


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding of x [..., d], by angles [..., d / 2]."""
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


@dataclass(frozen=True)
class Loader:
    weights: Weights
    device: torch.device
    dtype: torch.dtype

    @property
    def exact(self) -> "Loader":
        return Loader(self.weights, self.device, torch.float32)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self._stacked({name: shape[0]}, *shape[1:])

    def linear(self, name: str, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
        return self.fused({name: outputs}, inputs, bias)

    def fused(self, outputs: Mapping[str, int], inputs: int, bias: bool = True) -> nn.Linear:
        """Several layers on one input as one layer, their outputs side by side."""
        weight = self._stacked({f"{name}.weight": n for name, n in outputs.items()}, inputs)
        biases = {f"{name}.bias": n for name, n in outputs.items()}
        return linear_from(weight, self._stacked(biases) if bias else None)

    def table(self, name: str, width: int) -> nn.Parameter:
        """A word table. A look-up loses nothing, so one stored in 16 bits stays in them."""
        words = self.weights.read(name, self.weights.shape(name)[0], width)
        dtype = words.dtype if words.itemsize == 2 else self.dtype
        return frozen(_empty(words.shape, dtype, self.device).copy_(words))

    def fill(self, module: nn.Module, prefix: str) -> Any:
        """Give a module that was built on the meta device its parameters."""
        for path, owner in module.named_modules(prefix=prefix):
            loader = self if isinstance(owner, nn.Linear) else self.exact
            for name, empty in list(owner.named_parameters(recurse=False)):
                setattr(owner, name, frozen(loader.tensor(f"{path}.{name}", *empty.shape)))
        return module.eval()

    def _stacked(self, rows: Mapping[str, int], *rest: int) -> Tensor:
        """The named tensors, one under another, each converted straight into its place."""
        whole = _empty((sum(rows.values()), *rest), self.dtype, self.device)
        for name, place in zip(rows, whole.split(list(rows.values())), strict=True):
            place.copy_(self.weights.read(name, *place.shape))
        return whole


def _empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks the kernel for huge pages and torch does not. Page faults are most of a load.
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)

"""Layers made straight from a checkpoint's tensors, so that nothing random is ever built.

Only the matrices of the big transformers take the low precision. Norms, residual streams, and the
small layers at either end stay in float32.
"""

import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vlatune.checkpoints.weights import Weights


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
        return self.weights.read(name, *shape).to(self.device, self.dtype)

    def linear(self, name: str, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
        return self.fused({name: outputs}, inputs, bias)

    def fused(self, outputs: Mapping[str, int], inputs: int, bias: bool = True) -> nn.Linear:
        """Several layers on one input as one layer, their outputs side by side."""

        def gather(part: str, *rest: int) -> Tensor:
            pieces = [self.tensor(f"{name}.{part}", n, *rest) for name, n in outputs.items()]
            return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

        return linear_from(gather("weight", inputs), gather("bias") if bias else None)

    def table(self, name: str, width: int) -> nn.Parameter:
        """A word table. A look-up loses nothing, so one stored in 16 bits stays in them."""
        words = self.weights.read(name, self.weights.shape(name)[0], width)
        return frozen(words.to(self.device, words.dtype if words.itemsize == 2 else self.dtype))

    def fill(self, module: nn.Module, prefix: str) -> Any:
        """Give a module that was built on the meta device its parameters."""
        for path, owner in module.named_modules(prefix=prefix):
            loader = self if isinstance(owner, nn.Linear) else self.exact
            for name, empty in list(owner.named_parameters(recurse=False)):
                setattr(owner, name, frozen(loader.tensor(f"{path}.{name}", *empty.shape)))
        return module.eval()

"""Build layers straight from a checkpoint's tensors, with no random initialization.

Only the matrices of the big transformers take the low precision. Norms, residual streams, and the
small layers at either end stay in float32. The "prefix" is the part of a network that runs once per
observation, and not at every solver step.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.models.checkpoints.weights import Weights
from vlatune.ops.float8 import FLOAT8, Float8Linear
from vlatune.ops.plain import Matrix, Norm

ALIGNMENT = 64  # bytes, as torch aligns its own tensors


def frozen_parameter(tensor: Tensor) -> nn.Parameter:
    """Wrap a tensor as a parameter that takes no gradient."""
    return nn.Parameter(tensor, requires_grad=False)


def linear_from(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """Return a linear layer that holds `weight` [outputs, inputs] and `bias`."""
    layer = nn.Linear(1, 1, bias=bias is not None, device="meta")
    layer.out_features, layer.in_features = weight.shape
    layer.weight = frozen_parameter(weight.contiguous())
    if bias is not None:
        layer.bias = frozen_parameter(bias)
    return layer


def padded_mlp(up: nn.Linear, down: nn.Linear, multiple: int) -> tuple[nn.Linear, nn.Linear]:
    """Return the same MLP, with its hidden width padded by zeros to a multiple of `multiple`."""
    extra = -up.out_features % multiple
    return (
        linear_from(F.pad(up.weight, (0, 0, 0, extra)), F.pad(up.bias, (0, extra))),
        linear_from(F.pad(down.weight, (0, extra)), down.bias),
    )


def compose_linears(first: nn.Linear, second: nn.Linear) -> nn.Linear:
    """Return one layer that equals `first` followed by `second`, with no activation between."""
    weight = second.weight.double() @ first.weight.double()
    bias = second.weight.double() @ first.bias.double()
    if second.bias is not None:
        bias = bias + second.bias
    return linear_from(weight.float(), bias.float())


def patchify(pixels: Tensor, patch: int, merge: int = 1) -> Tensor:
    """Cut images [..., C, height, width] into flat square patches, [..., patches, C·patch²].

    The `merge` × `merge` patches that later become one token are adjacent in the result.
    """
    # [..., C, token row, patch row, y, token column, patch column, x]
    split = pixels.unflatten(-1, (-1, merge, patch)).unflatten(-4, (-1, merge, patch))
    # [..., token row, token column, patch row, patch column, C, y, x]
    ordered = split.movedim((-6, -3, -5, -2), (-7, -6, -5, -4))
    return ordered.flatten(-3).flatten(-5, -2)


@dataclass(frozen=True)
class LayerLoader:
    """Reads named tensors into layers on one device, checking each tensor's shape."""

    weights: Weights
    device: torch.device
    dtype: torch.dtype  # of the big matrices
    float8_prefix: bool = False  # the MLPs of the prefix's language model take FP8

    @classmethod
    def at_precision(
        cls, weights: Weights, device: torch.device, dtype: torch.dtype
    ) -> "LayerLoader":
        """Return the loader for a `--dtype`. With FP8, all but the prefix's MLPs stay in bf16."""
        if dtype == FLOAT8:
            return cls(weights, device, torch.bfloat16, float8_prefix=True)
        return cls(weights, device, dtype)

    @property
    def precision(self) -> torch.dtype:
        """The type that `--dtype` asked for."""
        return FLOAT8 if self.float8_prefix else self.dtype

    @property
    def fp32(self) -> "LayerLoader":
        """A loader of the same weights that keeps them in float32."""
        return LayerLoader(self.weights, self.device, torch.float32)

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Read one tensor, which must have this shape."""
        return self._concatenated({name: shape[0]}, *shape[1:])

    def linear(self, name: str, inputs: int, outputs: int, bias: bool = True) -> nn.Linear:
        """Read the linear layer whose tensors are `name`.weight and `name`.bias."""
        return self.fused({name: outputs}, inputs, bias)

    def fused(self, outputs: Mapping[str, int], inputs: int, bias: bool = True) -> nn.Linear:
        """Read several layers that share an input as one layer, their outputs side by side.

        `outputs` maps each layer's name to its number of outputs.
        """
        weights = {f"{name}.weight": count for name, count in outputs.items()}
        biases = {f"{name}.bias": count for name, count in outputs.items()}
        weight = self._concatenated(weights, inputs)
        return linear_from(weight, self._concatenated(biases) if bias else None)

    def table(self, name: str, width: int) -> nn.Parameter:
        """Read a token embedding. One stored in 16 bits is kept so, as widening adds nothing."""
        embedding = self.weights.read(name, self.weights.shape(name)[0], width)
        dtype = embedding.dtype if embedding.itemsize == 2 else self.dtype
        return frozen_parameter(_allocate(embedding.shape, dtype, self.device).copy_(embedding))

    def mlp_matrix(self, outputs: Mapping[str, int], inputs: int) -> Matrix:
        """Read layers as `fused` does, but with no bias, and in FP8 if that was asked for."""
        layer = self.fused(outputs, inputs, bias=False)
        return Float8Linear(layer.weight) if self.float8_prefix else layer

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        """Read a LayerNorm, in float32."""
        scale = self.fp32.tensor(f"{name}.weight", width)
        shift = self.fp32.tensor(f"{name}.bias", width)
        return Norm(scale, shift, eps, centered=True)

    def _concatenated(self, rows: Mapping[str, int], *trailing_shape: int) -> Tensor:
        """Read tensors with these numbers of rows into one, converting each straight into place."""
        result = _allocate((sum(rows.values()), *trailing_shape), self.dtype, self.device)
        for name, block in zip(rows, result.split(list(rows.values())), strict=True):
            block.copy_(self.weights.read(name, *block.shape))
        return result


def _allocate(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return an uninitialized tensor, as `torch.empty` does, but quicker to fill on a CPU."""
    if device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    # NumPy asks the kernel for huge pages and torch does not. Page faults dominate a load.
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape)

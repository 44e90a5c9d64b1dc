"""Layers made straight from a checkpoint's tensors, so that nothing random is ever built.

Only the matrices of the big transformers take the low precision. Norms, residual streams, and the
small layers at either end stay in float32.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.models.checkpoints.weights import Weights
from vlatune.ops.float8 import FLOAT8, Float8Linear
from vlatune.ops.plain import Matrix, Norm, PlainOps

ALIGNMENT = 64  # bytes, as torch aligns its own


class NetworkSizes(NamedTuple):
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
    """`see` and `encode` run once for each observation, and `velocity` at each solver step.

    They take what is batch first by position, and the rest by keyword.
    """

    sizes: NetworkSizes
    device: torch.device
    dtype: torch.dtype
    skipped: int  # tensors of the checkpoint
    ops: PlainOps = PlainOps()  # on a GPU, the fused ones replace these once they are checked

    @property
    def engine(self) -> str:
        return self.ops.name

    def see(self, pixels: Tensor) -> Tensor:
        """The part of the prefix that needs no text. A GPU runs it while the host tokenizes."""
        return pixels

    def whole_prefix(self, **inputs: Any) -> Any:
        """`see` and `encode` as one function, for an export. The first input is the pixels."""
        pixels, *others = inputs.values()
        return self.encode(self.see(pixels), *others)  # type: ignore[operator]

    def describe(self) -> str:
        count = sum(weight.numel() for weight in self.parameters())
        size = sum(weight.nbytes for weight in self.parameters())
        return (
            f"all present: {count / 1e6:,.1f} M parameters in {size / 1e9:.2f} GB, "
            f"and {self.skipped} tensors skipped as unused"
        )


def frozen_parameter(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def linear_from(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    layer = nn.Linear(1, 1, bias=bias is not None, device="meta")
    layer.out_features, layer.in_features = weight.shape
    layer.weight = frozen_parameter(weight.contiguous())
    if bias is not None:
        layer.bias = frozen_parameter(bias)
    return layer


def padded_mlp(up: nn.Linear, down: nn.Linear, multiple: int) -> tuple[nn.Linear, nn.Linear]:
    """The same MLP, with hidden units of zero added up to a multiple."""
    extra = -up.out_features % multiple
    return (
        linear_from(F.pad(up.weight, (0, 0, 0, extra)), F.pad(up.bias, (0, extra))),
        linear_from(F.pad(down.weight, (0, extra)), down.bias),
    )


def compose_linears(first: nn.Linear, second: nn.Linear) -> nn.Linear:
    """One layer that equals two with no activation between them."""
    weight = second.weight.double() @ first.weight.double()
    bias = second.weight.double() @ first.bias.double()
    if second.bias is not None:
        bias = bias + second.bias
    return linear_from(weight.float(), bias.float())


def patchify(pixels: Tensor, patch: int, merge: int = 1) -> Tensor:
    """[..., C, height, width] as [..., patches, C·patch²]. Those of one token lie together."""
    parts = pixels.unflatten(-1, (-1, merge, patch)).unflatten(-4, (-1, merge, patch))
    return parts.movedim((-6, -3, -5, -2), (-7, -6, -5, -4)).flatten(-3).flatten(-5, -2)


@dataclass(frozen=True)
class LayerLoader:
    weights: Weights
    device: torch.device
    dtype: torch.dtype  # of the big matrices
    float8_prefix: bool = False  # the MLPs of the prefix's language model take FP8

    @classmethod
    def at_precision(
        cls, weights: Weights, device: torch.device, dtype: torch.dtype
    ) -> "LayerLoader":
        """With FP8, all but the prefix's MLPs stay in bf16."""
        if dtype == FLOAT8:
            return cls(weights, device, torch.bfloat16, float8_prefix=True)
        return cls(weights, device, dtype)

    @property
    def precision(self) -> torch.dtype:
        """What `--dtype` asked for."""
        return FLOAT8 if self.float8_prefix else self.dtype

    @property
    def exact(self) -> "LayerLoader":
        return LayerLoader(self.weights, self.device, torch.float32)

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
        return frozen_parameter(_empty(words.shape, dtype, self.device).copy_(words))

    def mlp_matrix(self, outputs: Mapping[str, int], inputs: int) -> Matrix:
        """Like `fused`, but with no bias, and in FP8 if that was asked for."""
        layer = self.fused(outputs, inputs, bias=False)
        return Float8Linear(layer.weight) if self.float8_prefix else layer

    def layer_norm(self, name: str, width: int, eps: float) -> Norm:
        scale = self.exact.tensor(f"{name}.weight", width)
        shift = self.exact.tensor(f"{name}.bias", width)
        return Norm(scale, shift, eps, centered=True)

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

"""The two kinds of transformer layer that all the VLAs are built from.

A layer takes the residual stream x and the `update` that the layer before it has not yet added.
It returns both again. That way each addition fuses with the norm that follows it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from vlatune.models.vla.parts import LayerLoader, padded_mlp
from vlatune.ops.plain import Activation, Heads, KeyValues, Norm, PlainOps, Rope

GPU_ALIGNMENT = 64  # SigLIP's rows of 4,304 numbers would straddle the lines of the L2 cache


class EncoderNames(NamedTuple):
    """What a checkpoint calls the parts of an `EncoderLayer`."""

    norms: tuple[str, str]
    qkv: Sequence[str]  # one matrix or three
    out: str
    up: str
    down: str


class EncoderLayer(nn.Module):
    """A vision transformer's layer: layer norms, full attention and a GELU MLP, all with biases."""

    def __init__(
        self, loader: LayerLoader, name: str, names: EncoderNames, heads: int, eps: float
    ) -> None:
        super().__init__()
        hidden, width = loader.weights.shape(f"{name}.{names.up}.weight")
        self.heads = Heads(heads, heads, width // heads)
        self.norms = [loader.layer_norm(f"{name}.{norm}", width, eps) for norm in names.norms]
        outputs = {f"{name}.{part}": 3 * width // len(names.qkv) for part in names.qkv}
        self.qkv = loader.fused(outputs, width)
        self.out = loader.linear(f"{name}.{names.out}", width, width)
        self.up = loader.linear(f"{name}.{names.up}", width, hidden)
        self.down = loader.linear(f"{name}.{names.down}", hidden, width)
        if loader.device.type != "cpu":
            self.up, self.down = padded_mlp(self.up, self.down, GPU_ALIGNMENT)

    def forward(
        self,
        ops: PlainOps,
        x: Tensor,  # [B, S, width]
        update: Tensor | None,
        rope: Rope | None = None,
        lengths: Tensor | None = None,  # [B], where the rows have padding on the right
    ) -> tuple[Tensor, Tensor]:
        dtype = self.qkv.weight.dtype
        x, normed = ops.add_and_norm(x, update, self.norms[0], dtype)
        queries, own = ops.qkv_rope(normed, self.qkv, self.heads, rope)
        attended = ops.attention(queries, cache=own._replace(lengths=lengths))
        x, normed = ops.add_and_norm(x, ops.update(attended, self.out), self.norms[1], dtype)
        return x, ops.mlp(normed, self.up, self.down)


class LanguageLayer(nn.Module):
    """The matrices of a Gemma or Qwen layer. Its owner supplies the norms and the attention."""

    def __init__(
        self, loader: LayerLoader, name: str, width: int, heads: Heads, activation: Activation
    ) -> None:
        super().__init__()
        self.heads = heads
        self.activation = activation
        counts = {"q": heads.queries, "k": heads.keys, "v": heads.keys}
        outputs = {f"{name}.self_attn.{part}_proj": n * heads.size for part, n in counts.items()}
        self.qkv = loader.fused(outputs, width, bias=False)
        attended = heads.queries * heads.size
        self.out = loader.linear(f"{name}.self_attn.o_proj", attended, width, bias=False)
        hidden = loader.weights.shape(f"{name}.mlp.up_proj.weight")[0]
        outputs = {f"{name}.mlp.{part}_proj": hidden for part in ("gate", "up")}
        self.gate_up = loader.mlp_matrix(outputs, width)
        self.down = loader.mlp_matrix({f"{name}.mlp.down_proj": width}, hidden)

    def project(
        self, ops: PlainOps, normed: Tensor, rope: Rope, head_norm: Norm | None = None
    ) -> tuple[Tensor, KeyValues]:
        """The queries, keys and values of the normalized tokens."""
        return ops.qkv_rope(normed, self.qkv, self.heads, rope, head_norm)

    def finish(
        self, ops: PlainOps, x: Tensor, attended: Tensor, norm: Norm, gate: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Add the attention's result to x, scaled by `gate`. Return x and the MLP's update."""
        x, normed = ops.add_and_norm(x, ops.update(attended, self.out), norm, attended.dtype, gate)
        return x, ops.gated_mlp(normed, self.gate_up, self.down, self.activation)

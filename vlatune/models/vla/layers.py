"""The transformer layers that all the VLAs (vision-language-action models) are built from.

Each layer takes the residual stream, `hidden_states`, and an `update`: the previous layer's MLP
output, which has not been added to the stream yet. It returns the same pair. Delaying the addition
lets one GPU kernel do both the addition and the norm that follows it.

Shapes: B observations, S tokens, and heads of size d.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vlatune.models.vla.parts import LayerLoader, padded_mlp
from vlatune.ops.plain import Activation, Heads, KeyValues, Norm, PlainOps, Rope

# On a GPU, an MLP's width is padded to a multiple of this. SigLIP's rows of 4,304 elements would
# otherwise straddle the lines of the L2 cache.
GPU_ALIGNMENT = 64
# What checkpoints call the norms before a language layer's attention and before its MLP.
LANGUAGE_NORM_NAMES = ("input_layernorm", "post_attention_layernorm")


def rms_norm(scale: Tensor, eps: float, shift: Tensor | None = None) -> Norm:
    """Return the parameters of an RMS norm."""
    return Norm(scale=scale, shift=shift, eps=eps, centered=False)


def rope_frequencies(dim: int, theta: float) -> Tensor:
    """Return the frequencies [dim / 2] of a rotary position embedding, in radians per position."""
    exponents = torch.arange(0, dim, 2).float() / dim
    return 1.0 / theta**exponents


def time_sinusoids(time: Tensor, dim: int, periods: tuple[float, float]) -> Tensor:
    """Return the sines and then the cosines [dim] of a flow time, which is a float64 scalar.

    Their periods run geometrically from the shortest to the longest of `periods`.
    """
    shortest, longest = periods
    fractions = torch.linspace(0, 1, dim // 2, dtype=torch.float64)
    phases = math.tau / (shortest * (longest / shortest) ** fractions) * time
    return torch.cat([phases.sin(), phases.cos()]).float()


class EncoderNames(NamedTuple):
    """The names that a checkpoint gives to the parts of a `GeluLayer`."""

    norms: tuple[str, str]  # before the attention, and before the MLP
    qkv: Sequence[str]  # one combined projection, or three separate ones
    out: str  # the attention's output projection
    up: str  # the MLP's first layer
    down: str  # the MLP's second layer


class GeluLayer(nn.Module):
    """The base of layers with biases and a GELU MLP. A subclass adds the norms and attention."""

    def __init__(self, loader: LayerLoader, name: str, names: EncoderNames, num_heads: int) -> None:
        super().__init__()
        mlp_dim, self.width = loader.weights.shape(f"{name}.{names.up}.weight")
        self.heads = Heads(num_heads, num_heads, self.width // num_heads)
        self.o_proj = loader.linear(f"{name}.{names.out}", self.width, self.width)
        self.up_proj = loader.linear(f"{name}.{names.up}", self.width, mlp_dim)
        self.down_proj = loader.linear(f"{name}.{names.down}", mlp_dim, self.width)

    def after_attention(
        self, ops: PlainOps, hidden_states: Tensor, attn_output: Tensor, mlp_norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """Add the attention's output to the hidden states. Return them and the MLP's update."""
        update = ops.update(attn_output, self.o_proj)
        dtype = self.o_proj.weight.dtype
        hidden_states, normed = ops.add_and_norm(hidden_states, update, mlp_norm, dtype)
        return hidden_states, ops.mlp(normed, self.up_proj, self.down_proj)


class EncoderLayer(GeluLayer):
    """A vision transformer's layer: layer norms, bidirectional attention and a GELU MLP."""

    def __init__(
        self, loader: LayerLoader, name: str, names: EncoderNames, heads: int, eps: float
    ) -> None:
        super().__init__(loader, name, names, heads)
        attention_norm, mlp_norm = names.norms
        self.attention_norm = loader.layer_norm(f"{name}.{attention_norm}", self.width, eps)
        self.mlp_norm = loader.layer_norm(f"{name}.{mlp_norm}", self.width, eps)
        projection_size = 3 * self.width // len(names.qkv)
        qkv_sizes = {f"{name}.{projection}": projection_size for projection in names.qkv}
        self.qkv_proj = loader.fused(qkv_sizes, self.width)
        if loader.device.type != "cpu":
            self.up_proj, self.down_proj = padded_mlp(self.up_proj, self.down_proj, GPU_ALIGNMENT)

    def forward(
        self,
        ops: PlainOps,
        hidden_states: Tensor,  # [B, S, width]
        update: Tensor | None,
        rope: Rope | None = None,
        lengths: Tensor | None = None,  # [B]: tokens per row, if rows are padded on the right
    ) -> tuple[Tensor, Tensor]:
        """Run the layer, and return the hidden states and the next update."""
        dtype = self.qkv_proj.weight.dtype
        hidden_states, normed = ops.add_and_norm(hidden_states, update, self.attention_norm, dtype)
        queries, self_kv = ops.qkv_rope(normed, self.qkv_proj, self.heads, rope)
        attn_output = bidirectional_attention(ops, queries, self_kv, lengths)
        return self.after_attention(ops, hidden_states, attn_output, self.mlp_norm)


class LanguageLayer(nn.Module):
    """The projections of a Gemma, Llama or Qwen layer. The caller supplies norms and attention.

    If `heads` has no key heads, the layer projects only queries, as cross-attention needs.
    """

    def __init__(
        self, loader: LayerLoader, name: str, width: int, heads: Heads, activation: Activation
    ) -> None:
        super().__init__()
        self.heads = heads
        self.activation = activation
        query_dim = heads.queries * heads.size
        kv_dim = heads.keys * heads.size
        qkv_sizes = {f"{name}.self_attn.q_proj": query_dim}
        if heads.keys:
            qkv_sizes[f"{name}.self_attn.k_proj"] = kv_dim
            qkv_sizes[f"{name}.self_attn.v_proj"] = kv_dim
        self.qkv_proj = loader.fused(qkv_sizes, width, bias=False)
        self.o_proj = loader.linear(f"{name}.self_attn.o_proj", query_dim, width, bias=False)
        mlp_dim = loader.weights.shape(f"{name}.mlp.up_proj.weight")[0]
        gate_up_sizes = {f"{name}.mlp.gate_proj": mlp_dim, f"{name}.mlp.up_proj": mlp_dim}
        self.gate_up_proj = loader.mlp_matrix(gate_up_sizes, width)
        self.down_proj = loader.mlp_matrix({f"{name}.mlp.down_proj": width}, mlp_dim)

    def project_qkv(
        self, ops: PlainOps, normed: Tensor, rope: Rope, head_norm: Norm | None = None
    ) -> tuple[Tensor, KeyValues]:
        """Return the queries, keys and values of the normalized hidden states, after RoPE."""
        return ops.qkv_rope(normed, self.qkv_proj, self.heads, rope, head_norm)

    def after_attention(
        self,
        ops: PlainOps,
        hidden_states: Tensor,
        attn_output: Tensor,
        mlp_norm: Norm,
        gate: Tensor | None = None,  # [width]: scales the attention's contribution
    ) -> tuple[Tensor, Tensor]:
        """Add the attention's output to the hidden states. Return them and the MLP's update."""
        update = ops.update(attn_output, self.o_proj)
        dtype = attn_output.dtype
        hidden_states, normed = ops.add_and_norm(hidden_states, update, mlp_norm, dtype, gate)
        mlp_update = ops.gated_mlp(normed, self.gate_up_proj, self.down_proj, self.activation)
        return hidden_states, mlp_update


def bidirectional_attention(
    ops: PlainOps, queries: Tensor, self_kv: KeyValues, lengths: Tensor | None
) -> Tensor:
    """Let each token attend to the first `lengths` [B] tokens of its row, or to all of them."""
    # The keys are passed as a KV cache, since only that path of `attention` masks padding.
    return ops.attention(queries, kv_cache=self_kv._replace(lengths=lengths))

"""The two Gemma transformers of pi0 and pi0.5.

The prefix model reads the images and the prompt once per observation, and leaves a KV cache. The
action expert attends to that cache at every solver step. Both have a single key-value head.

Shapes: B observations, K samples per observation, P prefix tokens, S suffix (state and action)
tokens, and heads of size d.
"""

import dataclasses

import torch
from torch import Tensor, nn

from vlatune.models.vla.layers import (
    LANGUAGE_NORM_NAMES,
    LanguageLayer,
    bidirectional_attention,
    rms_norm,
    rope_frequencies,
)
from vlatune.models.vla.parts import LayerLoader, frozen_parameter
from vlatune.ops.plain import Heads, KeyValues, Mask, PlainOps, Rope, apply_rope

NORM_EPS = 1e-6
ROPE_THETA = 10_000.0


def norm_scale(loader: LayerLoader, name: str, width: int) -> Tensor:
    """Load the scale [width] of an RMS norm. Gemma's checkpoints store the scale minus 1."""
    return 1 + loader.fp32.tensor(f"{name}.weight", width)


class GemmaPrefix(nn.Module):
    """PaliGemma's language model, which turns image and prompt tokens into a KV cache.

    The expert reads only keys and values, so of the last layer only those projections are loaded.
    """

    def __init__(self, loader: LayerLoader, name: str) -> None:
        super().__init__()
        weights = loader.weights
        self.dtype = loader.dtype
        layer_names = weights.layer_names(f"{name}.layers")
        self.num_layers = len(layer_names)
        last_attention = f"{layer_names[-1]}.self_attn"
        head_dim, self.width = weights.shape(f"{last_attention}.k_proj.weight")
        query_dim = weights.shape(f"{layer_names[0]}.self_attn.q_proj.weight")[0]
        self.heads = Heads(queries=query_dim // head_dim, keys=1, size=head_dim)

        self.layers = nn.ModuleList(
            LanguageLayer(loader, layer_name, self.width, self.heads, "gelu")
            for layer_name in layer_names[:-1]
        )
        norm_names = _norm_names(layer_names)[:-1]  # the last layer's MLP never runs
        self.norms = [
            rms_norm(norm_scale(loader, norm_name, self.width), NORM_EPS)
            for norm_name in norm_names
        ]
        kv_sizes = {f"{last_attention}.k_proj": head_dim, f"{last_attention}.v_proj": head_dim}
        self.last_kv_proj = loader.fused(kv_sizes, self.width, bias=False)
        self.inv_freq = frozen_parameter(rope_frequencies(head_dim, ROPE_THETA).to(loader.device))

    def rope(self, positions: Tensor) -> Rope:
        """Return the RoPE tables [..., d / 2] for token positions [...]."""
        return Rope.from_angles(positions[..., None] * self.inv_freq)

    def forward(self, ops: PlainOps, hidden_states: Tensor, lengths: Tensor) -> Tensor:
        """Run the prefix tokens [B, P, width] through the model, and return their KV cache.

        Rows are padded on the right, and `lengths` [B] counts their tokens without the padding.
        The cache is [B, P, 2 · layers, d], with each layer's keys followed by its values.
        """
        rope = self.rope(torch.arange(hidden_states.shape[1], device=hidden_states.device))
        kv_cache = []
        update = None
        layer: LanguageLayer
        for index, layer in enumerate(self.layers):  # type: ignore[assignment]
            attention_norm = self.norms[2 * index]
            mlp_norm = self.norms[2 * index + 1]
            hidden_states, normed = ops.add_and_norm(
                hidden_states, update, attention_norm, self.dtype
            )
            queries, self_kv = layer.project_qkv(ops, normed, rope)
            kv_cache += [self_kv.keys, self_kv.values]
            attn_output = bidirectional_attention(ops, queries, self_kv, lengths)
            hidden_states, update = layer.after_attention(ops, hidden_states, attn_output, mlp_norm)

        _, normed = ops.add_and_norm(hidden_states, update, self.norms[-1], self.dtype)
        keys, values = self.last_kv_proj(normed)[:, :, None].chunk(2, dim=-1)
        kv_cache += [apply_rope(keys, rope).to(self.dtype), values]
        return torch.cat(kv_cache, dim=2)


class GemmaExpert(nn.Module):
    """The action expert: a smaller Gemma that runs at every solver step.

    The caller supplies the norms' parameters as `modulation`, in the order of `norm_names`,
    because pi0.5 computes them from the flow time.
    """

    def __init__(self, loader: LayerLoader, name: str, width: int, prefix: GemmaPrefix) -> None:
        super().__init__()
        self.dtype = loader.dtype
        loader = dataclasses.replace(loader, float8_prefix=False)  # FP8 is for the prefix only
        layer_names = [f"{name}.layers.{index}" for index in range(prefix.num_layers)]
        self.layers = nn.ModuleList(
            LanguageLayer(loader, layer_name, width, prefix.heads, "gelu")
            for layer_name in layer_names
        )
        self.norm_names = [*_norm_names(layer_names), f"{name}.norm"]

    def forward(
        self,
        ops: PlainOps,
        hidden_states: Tensor,  # [B, K, S, width]
        modulation: Tensor,  # [norms, 3, width]: per norm, its scale, its shift, its branch's gate
        kv_cache: Tensor,  # from `GemmaPrefix`
        lengths: Tensor,  # [B]: prefix tokens per row, without padding
        rope: Rope,
        mask: Mask,
    ) -> Tensor:
        """Run the suffix tokens through the expert. Return float32 [B, K, S, width], normalized."""
        scales, shifts, gates = modulation.unbind(1)
        norms = [
            rms_norm(scale, NORM_EPS, shift)
            for scale, shift in zip(scales.unbind(), shifts.unbind(), strict=True)
        ]
        branch_gates = gates.unbind()
        cache_entries = kv_cache.split(1, dim=2)
        update = None
        mlp_gate = None
        layer: LanguageLayer
        for index, layer in enumerate(self.layers):  # type: ignore[assignment]
            # Each layer has two consecutive norms, gates and cache entries.
            pair = slice(2 * index, 2 * index + 2)
            attention_norm, mlp_norm = norms[pair]
            prefix_keys, prefix_values = cache_entries[pair]
            hidden_states, normed = ops.add_and_norm(
                hidden_states, update, attention_norm, self.dtype, mlp_gate
            )
            queries, self_kv = layer.project_qkv(ops, normed, rope)
            prefix_kv = KeyValues(prefix_keys, prefix_values, lengths)
            attn_output = ops.attention(queries, self_kv, prefix_kv, mask)
            attention_gate, mlp_gate = branch_gates[pair]
            hidden_states, update = layer.after_attention(
                ops, hidden_states, attn_output, mlp_norm, attention_gate
            )
        _, normed = ops.add_and_norm(hidden_states, update, norms[-1], torch.float32, mlp_gate)
        return normed


def _norm_names(layer_names: list[str]) -> list[str]:
    """Return the checkpoint names of each layer's two norms, in the order in which they run."""
    return [f"{layer}.{norm}" for layer in layer_names for norm in LANGUAGE_NORM_NAMES]

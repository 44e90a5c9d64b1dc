"""The two Llama transformers of SmolVLA.

The prefix model reads the images, the prompt and the state once per observation, and leaves keys
and values. The action expert attends to them at every solver step.

Shapes: B observations, K samples per observation, P prefix tokens, H action tokens, and heads of
size d. Layers pass on an `update` as models/vla/layers.py describes.
"""

import dataclasses

import torch
from torch import Tensor, nn

from vlatune.models.smolvla.architecture import Architecture
from vlatune.models.vla.layers import LANGUAGE_NORM_NAMES, LanguageLayer, rms_norm, rope_frequencies
from vlatune.models.vla.parts import LayerLoader, frozen_parameter
from vlatune.ops.plain import Heads, KeyValues, Norm, PlainOps, Rope, apply_rope

ROPE_THETA = 10_000.0  # lerobot uses this value, whatever the vision-language model's config says


class LlamaLayer(LanguageLayer):
    """A layer's projections and its two RMS norms."""

    def __init__(
        self, loader: LayerLoader, name: str, width: int, heads: Heads, norm_eps: float
    ) -> None:
        super().__init__(loader, name, width, heads, "silu")
        attention_norm, mlp_norm = LANGUAGE_NORM_NAMES
        self.attention_norm = _load_norm(loader, f"{name}.{attention_norm}", width, norm_eps)
        self.mlp_norm = _load_norm(loader, f"{name}.{mlp_norm}", width, norm_eps)


class LlamaPrefix(nn.Module):
    """The language model, which turns the prefix tokens into keys and values.

    The expert reads nothing else. So the model stops at the last layer that the expert reads, and
    of that layer it loads only the key and value projections.
    """

    def __init__(self, loader: LayerLoader, name: str, architecture: Architecture) -> None:
        super().__init__()
        self.dtype = loader.dtype
        head_size = architecture.head_size
        norm_eps = architecture.norm_eps
        last_index = architecture.source_layers[-1]
        last_layer = f"{name}.layers.{last_index}"
        kv_dim, self.width = loader.weights.shape(f"{last_layer}.self_attn.k_proj.weight")
        query_dim = loader.weights.shape(f"{name}.layers.0.self_attn.q_proj.weight")[0]
        self.heads = Heads(queries=query_dim // head_size, keys=kv_dim // head_size, size=head_size)

        self.layers = nn.ModuleList(
            LlamaLayer(loader, f"{name}.layers.{index}", self.width, self.heads, norm_eps)
            for index in range(last_index)
        )
        self.last_norm = _load_norm(loader, f"{last_layer}.input_layernorm", self.width, norm_eps)
        kv_sizes = {f"{last_layer}.self_attn.{part}": kv_dim for part in ("k_proj", "v_proj")}
        self.last_kv_proj = loader.fused(kv_sizes, self.width, bias=False)
        self.inv_freq = frozen_parameter(rope_frequencies(head_size, ROPE_THETA).to(loader.device))

    def rope(self, positions: Tensor) -> Rope:
        """Return the RoPE tables [..., d / 2] for token positions [...]."""
        return Rope.from_angles(positions[..., None] * self.inv_freq)

    def forward(self, ops: PlainOps, hidden_states: Tensor, lengths: Tensor) -> list[KeyValues]:
        """Run the prefix tokens [B, P, width], and return each layer's keys and values.

        Rows are padded on the right, and `lengths` [B] counts their tokens without the padding.
        A row's last token is its state, to which the images and the prompt do not attend.
        """
        rope = self.rope(torch.arange(hidden_states.shape[1], device=hidden_states.device))
        kv_by_layer = []
        update = None
        layer: LlamaLayer
        for layer in self.layers:  # type: ignore[assignment]
            hidden_states, normed = ops.add_and_norm(
                hidden_states, update, layer.attention_norm, self.dtype
            )
            queries, self_kv = layer.project_qkv(ops, normed, rope)
            kv_by_layer.append(self_kv)
            padded_kv = self_kv._replace(lengths=lengths)
            attn_output = ops.attention(queries, kv_cache=padded_kv, mask="last unseen")
            hidden_states, update = layer.after_attention(
                ops, hidden_states, attn_output, layer.mlp_norm
            )

        _, normed = ops.add_and_norm(hidden_states, update, self.last_norm, self.dtype)
        by_head = self.last_kv_proj(normed).unflatten(-1, (-1, self.heads.size))
        keys, values = by_head.split(self.heads.keys, dim=-2)
        kv_by_layer.append(KeyValues(apply_rope(keys, rope).to(self.dtype), values))
        return kv_by_layer


class CrossAttentionLayer(LlamaLayer):
    """An expert layer whose action tokens attend only to the prefix, and so give only queries.

    Its keys and values are projections of the language model's keys and values.
    """

    def __init__(
        self, loader: LayerLoader, name: str, width: int, heads: Heads, norm_eps: float
    ) -> None:
        super().__init__(loader, name, width, heads._replace(keys=0), norm_eps)
        kv_dim = heads.keys * heads.size
        self.k_proj = loader.linear(f"{name}.self_attn.k_proj", kv_dim, kv_dim, bias=False)
        self.v_proj = loader.linear(f"{name}.self_attn.v_proj", kv_dim, kv_dim, bias=False)

    def project_prefix(self, prefix_kv: KeyValues) -> KeyValues:
        """Return this layer's keys and values, which are the same at every solver step."""
        keys = self.k_proj(prefix_kv.keys.flatten(-2))
        values = self.v_proj(prefix_kv.values.flatten(-2))
        return KeyValues(keys.view_as(prefix_kv.keys), values.view_as(prefix_kv.values))


class LlamaExpert(nn.Module):
    """The action expert: a narrower Llama that runs at every solver step."""

    def __init__(
        self, loader: LayerLoader, name: str, architecture: Architecture, prefix: LlamaPrefix
    ) -> None:
        super().__init__()
        self.dtype = loader.dtype
        self.kv_heads = prefix.heads.keys
        self.source_layers = architecture.source_layers
        loader = dataclasses.replace(loader, float8_prefix=False)  # FP8 is for the prefix only
        width = architecture.expert_width
        norm_eps = architecture.norm_eps
        self.layers = nn.ModuleList()
        for index, is_cross_attention in enumerate(architecture.is_cross_attention):
            layer_class = CrossAttentionLayer if is_cross_attention else LlamaLayer
            layer_name = f"{name}.layers.{index}"
            self.layers.append(layer_class(loader, layer_name, width, prefix.heads, norm_eps))
        self.final_norm = _load_norm(loader, f"{name}.norm", width, norm_eps)

        # In cross-attention, the actions' positions start from 0 and not from the prefix's length.
        cross_rope = prefix.rope(torch.arange(architecture.horizon, device=loader.device))
        self.cross_cos = frozen_parameter(cross_rope.cos)
        self.cross_sin = frozen_parameter(cross_rope.sin)

    def build_cache(self, kv_by_vlm_layer: list[KeyValues]) -> Tensor:
        """Return the KV cache [B, P, 2 · layers · key heads, d]: per layer, keys then values."""
        entries = []
        for layer, source_layer in zip(self.layers, self.source_layers, strict=True):
            prefix_kv = kv_by_vlm_layer[source_layer]
            if isinstance(layer, CrossAttentionLayer):
                prefix_kv = layer.project_prefix(prefix_kv)
            entries += [prefix_kv.keys, prefix_kv.values]
        return torch.cat(entries, dim=2)

    def forward(
        self,
        ops: PlainOps,
        hidden_states: Tensor,  # [B, K, H, width]
        kv_cache: Tensor,  # from `build_cache`
        lengths: Tensor,  # [B]: prefix tokens per row, without padding
        self_rope: Rope,  # for the positions that follow each row's prefix
    ) -> Tensor:
        """Run the action tokens through the expert. Return float32 [B, K, H, width], normalized."""
        cross_rope = Rope(self.cross_cos, self.cross_sin)
        cache_entries = kv_cache.split(self.kv_heads, dim=2)  # per layer, keys and then values
        update = None
        layer: LlamaLayer
        for index, layer in enumerate(self.layers):  # type: ignore[assignment]
            prefix_kv = KeyValues(cache_entries[2 * index], cache_entries[2 * index + 1], lengths)
            hidden_states, normed = ops.add_and_norm(
                hidden_states, update, layer.attention_norm, self.dtype
            )
            if isinstance(layer, CrossAttentionLayer):
                queries, _ = layer.project_qkv(ops, normed, cross_rope)
                attn_output = ops.attention(queries, kv_cache=prefix_kv)
            else:
                queries, self_kv = layer.project_qkv(ops, normed, self_rope)
                attn_output = ops.attention(queries, self_kv, prefix_kv, mask="causal")
            hidden_states, update = layer.after_attention(
                ops, hidden_states, attn_output, layer.mlp_norm
            )
        _, normed = ops.add_and_norm(hidden_states, update, self.final_norm, torch.float32)
        return normed


def _load_norm(loader: LayerLoader, name: str, width: int, eps: float) -> Norm:
    """Read an RMS norm, in float32."""
    return rms_norm(loader.fp32.tensor(f"{name}.weight", width), eps)

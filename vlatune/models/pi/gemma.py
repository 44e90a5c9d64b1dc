"""The Gemma layers of pi0 and pi0.5: a prefix that runs once, and an expert that reads its cache.

Both have a single key-value head. Shapes: B observations, K samples of each, P prefix tokens,
S suffix tokens, and heads of size d.
"""

import dataclasses

import torch
from torch import Tensor, nn

from vlatune.models.vla.layers import LanguageLayer
from vlatune.models.vla.parts import LayerLoader, frozen_parameter
from vlatune.ops.plain import Heads, KeyValues, Mask, Norm, PlainOps, Rope, rotate

NORM_EPS = 1e-6
ROPE_BASE = 10_000.0
NORMS = ("input_layernorm", "post_attention_layernorm")


def norm_scale(loader: LayerLoader, name: str, width: int) -> Tensor:
    return 1 + loader.exact.tensor(f"{name}.weight", width)  # Gemma stores it about zero


class GemmaPrefix(nn.Module):
    """The language model, as far as the expert reads it: up to its last keys and values."""

    def __init__(self, loader: LayerLoader, name: str) -> None:
        super().__init__()
        self.dtype = loader.dtype
        self.depth = loader.weights.count(f"{name}.layers")
        *layers, last = (f"{name}.layers.{index}" for index in range(self.depth))
        head_size, self.width = loader.weights.shape(f"{last}.self_attn.k_proj.weight")
        queries = loader.weights.shape(f"{name}.layers.0.self_attn.q_proj.weight")[0]
        self.heads = Heads(queries // head_size, 1, head_size)
        self.layers = nn.ModuleList(
            LanguageLayer(loader, layer, self.width, self.heads, "gelu") for layer in layers
        )
        names = [f"{layer}.{norm}" for layer in (*layers, last) for norm in NORMS][:-1]
        self.norms = [
            Norm(norm_scale(loader, norm, self.width), None, NORM_EPS, centered=False)
            for norm in names
        ]
        key_and_value = {f"{last}.self_attn.{part}_proj": head_size for part in "kv"}
        self.last_kv = loader.fused(key_and_value, self.width, bias=False)
        exponents = torch.arange(0, head_size, 2).float() / head_size
        self.frequencies = frozen_parameter((1.0 / ROPE_BASE**exponents).to(loader.device))

    def rope(self, positions: Tensor) -> Rope:
        angles = positions[..., None] * self.frequencies
        return Rope(angles.cos(), angles.sin())

    def forward(self, ops: PlainOps, x: Tensor, lengths: Tensor) -> Tensor:
        """Run x [B, P, width], whose padding is on the right, and return its KV cache.

        The cache is [B, P, 2 · depth, d], with each layer's keys and then its values.
        """
        rope = self.rope(torch.arange(x.shape[1], device=x.device))
        cache = []
        update = None
        layer: LanguageLayer
        for index, layer in enumerate(self.layers):  # type: ignore[assignment]
            x, normed = ops.add_and_norm(x, update, self.norms[2 * index], self.dtype)
            queries, own = layer.project(ops, normed, rope)
            cache += [own.keys, own.values]
            attended = ops.attention(queries, cache=own._replace(lengths=lengths))
            x, update = layer.finish(ops, x, attended, self.norms[2 * index + 1])
        _, normed = ops.add_and_norm(x, update, self.norms[-1], self.dtype)
        keys, values = self.last_kv(normed)[:, :, None].chunk(2, dim=-1)
        cache += [rotate(keys, rope).to(self.dtype), values]
        return torch.cat(cache, dim=2)


class GemmaExpert(nn.Module):
    """The action expert, which runs at every solver step."""

    def __init__(self, loader: LayerLoader, name: str, width: int, prefix: GemmaPrefix) -> None:
        super().__init__()
        self.dtype = loader.dtype
        loader = dataclasses.replace(loader, float8_prefix=False)
        layers = [f"{name}.layers.{index}" for index in range(prefix.depth)]
        self.layers = nn.ModuleList(
            LanguageLayer(loader, layer, width, prefix.heads, "gelu") for layer in layers
        )
        self.norm_names = [
            *(f"{layer}.{norm}" for layer in layers for norm in NORMS),
            f"{name}.norm",
        ]

    def forward(
        self,
        ops: PlainOps,
        x: Tensor,  # [B, K, S, width]
        modulation: Tensor,  # [norms, 3, width]: each one's scale and shift, and its branch's gate
        cache: Tensor,  # the prefix's
        lengths: Tensor,  # [B]: the prefix's tokens, without padding
        rope: Rope,
        mask: Mask,
    ) -> Tensor:
        scales, shifts, gates = (part.unbind() for part in modulation.unbind(1))
        norms = [Norm(*pair, NORM_EPS, False) for pair in zip(scales, shifts, strict=True)]
        cached = cache.split(1, dim=2)
        update = gate = None
        layer: LanguageLayer
        for index, layer in enumerate(self.layers):  # type: ignore[assignment]
            first = 2 * index
            second = first + 1
            x, normed = ops.add_and_norm(x, update, norms[first], self.dtype, gate)
            queries, own = layer.project(ops, normed, rope)
            prefix = KeyValues(cached[first], cached[second], lengths)
            attended = ops.attention(queries, own, prefix, mask)
            x, update = layer.finish(ops, x, attended, norms[second], gates[first])
            gate = gates[second]
        return ops.add_and_norm(x, update, norms[-1], torch.float32, gate)[1]

"""Transformer operations in plain torch: the version that CPUs and ONNX exports run.

These are also the reference that the fused GPU kernels are checked against.

Shapes: B observations, K samples per observation, S tokens, P tokens in a KV cache, and heads of
size d. Activations are [B, S, width] or [B, K, S, width].

The residual stream is the running sum of a transformer's hidden states, and is always float32. An
"update" is the output of an attention or MLP branch that has not yet been added to that sum.
"""

from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.ops.float8 import Float8Linear

Activation = Literal["gelu", "silu"]  # GELU in its tanh approximation
# The attention pattern within a sequence. With "first alone", the first token attends only to
# itself, and the other tokens attend to the whole sequence. With "last unseen", the last token
# before the padding attends to the whole sequence, and the others attend to every token but it.
Mask = Literal["all", "causal", "first alone", "last unseen"]
Matrix = nn.Linear | Float8Linear


class Norm(NamedTuple):
    """The parameters of a layer norm or, if `centered` is false, of an RMS norm.

    `scale` and `shift` are float32 [width], or None if the norm has no such term.
    """

    scale: Tensor | None
    shift: Tensor | None
    eps: float
    centered: bool


class Heads(NamedTuple):
    """The number and size of an attention layer's heads."""

    queries: int  # the number of query heads
    keys: int  # the number of key heads, which is also the number of value heads
    size: int  # the head dimension, d


class Rope(NamedTuple):
    """The tables of a rotary position embedding (RoPE): [S, d / 2], or [B, 1, S, d / 2]."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def from_angles(cls, angles: Tensor) -> Self:
        """Build the tables from rotation angles in radians."""
        return cls(angles.cos(), angles.sin())


class KeyValues(NamedTuple):
    """An attention layer's keys and values, each [..., tokens, key heads, d]."""

    keys: Tensor
    values: Tensor
    lengths: Tensor | None = None  # [B]; the tokens past a row's length are padding


class PlainOps:
    """The operations that a transformer layer calls. `FusedOps` overrides them with GPU kernels."""

    name = "plain"

    def linear(self, x: Tensor, layer: Matrix, activation: Activation | None = None) -> Tensor:
        """Apply a linear layer in the dtype of its weights, and then the activation, if any."""
        out = layer(x) if isinstance(layer, Float8Linear) else layer(x.to(layer.weight.dtype))
        return activate(out, activation) if activation else out

    def update(self, x: Tensor, layer: nn.Linear) -> Tensor:
        """Apply the last linear layer of an attention or MLP branch, and return its update.

        Pass the result only to `add` or `add_and_norm`, since `FusedOps` gives it another shape.
        """
        return self.linear(x, layer)

    def add(self, x: Tensor, update: Tensor | None) -> Tensor:
        """Add a branch's update to the residual stream."""
        return x if update is None else x + update

    def add_and_norm(
        self,
        x: Tensor,
        update: Tensor | None,
        norm: Norm,
        dtype: torch.dtype,
        gate: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return the residual stream x + gate · update, and its normalized copy in `dtype`."""
        if update is not None:
            x = x + (update if gate is None else update * gate)
        return x, normalize(x, norm).to(dtype)

    def qkv_rope(
        self,
        x: Tensor,
        layer: nn.Linear,
        heads: Heads,
        rope: Rope | None = None,
        head_norm: Norm | None = None,
    ) -> tuple[Tensor, KeyValues]:
        """Project x to queries [..., S, query heads, d], keys and values, and apply RoPE.

        `head_norm` is an RMS norm that is applied to each query and key head before RoPE. Its
        scale is [query heads + key heads, d].
        """
        qkv = self.linear(x, layer).unflatten(-1, (-1, heads.size))
        qk, values = qkv.split([heads.queries + heads.keys, heads.keys], dim=-2)
        if head_norm is not None:
            assert head_norm.scale is not None
            qk = F.rms_norm(qk.float(), (heads.size,), eps=head_norm.eps) * head_norm.scale
        if rope is not None:
            qk = apply_rope(qk, rope).to(values.dtype)
        queries, keys = qk.split([heads.queries, heads.keys], dim=-2)
        return queries, KeyValues(keys, values)

    def attention(
        self,
        queries: Tensor,
        self_kv: KeyValues | None = None,
        kv_cache: KeyValues | None = None,
        mask: Mask = "all",
    ) -> Tensor:
        """Attend to the queries' own sequence (`self_kv`), to a KV cache, or to both.

        An observation's K samples share its row of `kv_cache`. `mask` applies to `self_kv`, except
        for "last unseen", which is for a padded sequence that passes its own keys as `kv_cache`.
        The result has its heads concatenated: [..., S, query heads · d].
        """
        if kv_cache is None:
            assert self_kv is not None
            return _self_attention(queries, self_kv, mask)
        if self_kv is None:
            return _cache_attention(queries, kv_cache, mask)
        return _joint_attention(queries, self_kv, kv_cache, mask)

    def mlp(self, x: Tensor, up: nn.Linear, down: nn.Linear) -> Tensor:
        """Run a two-layer MLP, down(GELU(up(x))), and return its update."""
        return self.update(self.linear(x, up, "gelu"), down)

    def gated_mlp(self, x: Tensor, gate_up: Matrix, down: Matrix, activation: Activation) -> Tensor:
        """Run a gated MLP, down(activation(gate(x)) · up(x)), and return its update.

        `gate_up` holds both input projections as one matrix, with the gate's rows first.
        """
        if isinstance(gate_up, Float8Linear):
            gate, up = gate_up(x).float().chunk(2, dim=-1)
            return down(activate(gate, activation) * up)
        # With the weights on the left, a CPU's BLAS is a quarter faster on these wide products.
        gate, up = (gate_up.weight @ x.flatten(0, -2).T).chunk(2)
        hidden = activate(gate, activation).mul_(up).T.contiguous()
        return (down.weight @ hidden.T).T.view_as(x)


def activate(x: Tensor, activation: Activation) -> Tensor:
    """Apply the named activation function."""
    return F.gelu(x, approximate="tanh") if activation == "gelu" else F.silu(x)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    """Apply a layer norm or an RMS norm over the last axis of x."""
    if norm.centered:
        return F.layer_norm(x, x.shape[-1:], norm.scale, norm.shift, norm.eps)
    scaled = F.rms_norm(x, x.shape[-1:], norm.scale, norm.eps)
    return scaled if norm.shift is None else scaled + norm.shift


def apply_rope(x: Tensor, rope: Rope) -> Tensor:
    """Apply a rotary position embedding to x [..., S, heads, d]. The result is float32."""
    cos = rope.cos[..., None, :]
    sin = rope.sin[..., None, :]
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _self_attention(queries: Tensor, self_kv: KeyValues, mask: Mask) -> Tensor:
    """Attend within each sequence, with no KV cache."""
    assert mask in ("all", "causal"), "the other masks need a KV cache"
    q = queries.flatten(0, -4).transpose(1, 2)  # [sequences, heads, S, d]
    k = self_kv.keys.flatten(0, -4).transpose(1, 2)
    v = self_kv.values.flatten(0, -4).transpose(1, 2)
    group_size = q.shape[1] // k.shape[1]
    if group_size > 1:
        k = k.repeat_interleave(group_size, dim=1)
        v = v.repeat_interleave(group_size, dim=1)
    attn_output = F.scaled_dot_product_attention(q, k, v, is_causal=mask == "causal")
    return attn_output.transpose(1, 2).reshape(*queries.shape[:-2], -1)


def _cache_attention(queries: Tensor, kv_cache: KeyValues, mask: Mask) -> Tensor:
    """Attend to a KV cache only, ignoring its padding."""
    keys = kv_cache.keys.transpose(1, 2)
    values = kv_cache.values.transpose(1, 2)
    attention_mask = None
    if mask == "last unseen":
        group_size = queries.shape[-2] // keys.shape[1]
        attention_mask = _last_unseen_mask(kv_cache).repeat_interleave(group_size, dim=1)[:, None]
    elif kv_cache.lengths is not None:
        attention_mask = _attention_mask(kv_cache)[:, None, None]
    q = _group_by_kv_head(queries, keys.shape[1]).flatten(2, -2)
    attn_output = F.scaled_dot_product_attention(q, keys, values, attention_mask)
    return _merge_heads(attn_output, queries)


def _joint_attention(
    queries: Tensor, self_kv: KeyValues, kv_cache: KeyValues, mask: Mask
) -> Tensor:
    """Attend to a KV cache and to the queries' own sequence, with one softmax over both.

    The two sets of keys are never concatenated, which would copy the cache for every sample at
    every solver step.
    """
    _, num_samples, num_tokens, num_heads, head_dim = queries.shape
    _, cache_length, num_kv_heads, _ = kv_cache.keys.shape
    # [B, key heads, K, S · group size, d]
    q = _group_by_kv_head(queries * head_dim**-0.5, num_kv_heads).flatten(3, 4)

    cache_scores = q.flatten(2, 3) @ kv_cache.keys.permute(0, 2, 3, 1)
    cache_scores = cache_scores.unflatten(2, (num_samples, -1))
    if kv_cache.lengths is not None:
        padding_mask = ~_attention_mask(kv_cache)[:, None, None, None]
        cache_scores = cache_scores.masked_fill(padding_mask, -torch.inf)

    self_scores = q @ self_kv.keys.permute(0, 3, 1, 4, 2)
    if mask != "all":
        key_token = torch.arange(num_tokens, device=q.device)
        query_token = key_token.repeat_interleave(num_heads // num_kv_heads)[:, None]
        blocked_mask = key_token > query_token
        if mask == "first alone":
            blocked_mask = blocked_mask & (query_token == 0)
        self_scores = self_scores.masked_fill(blocked_mask, -torch.inf)

    scores = torch.cat([cache_scores, self_scores], dim=-1)
    attn_weights = scores.softmax(-1, dtype=torch.float32).to(q.dtype)
    cache_output = attn_weights[..., :cache_length].flatten(2, 3) @ kv_cache.values.transpose(1, 2)
    self_output = attn_weights[..., cache_length:] @ self_kv.values.permute(0, 3, 1, 2, 4)
    return _merge_heads(cache_output + self_output.flatten(2, 3), queries)


def _group_by_kv_head(queries: Tensor, num_kv_heads: int) -> Tensor:
    """Reshape queries [B, ..., heads, d] to [B, key heads, ..., group size, d].

    The query heads that share a key head then form one batch, so the keys need not be repeated.
    """
    return queries.unflatten(-2, (num_kv_heads, -1)).movedim(-3, 1)


def _merge_heads(attn_output: Tensor, queries: Tensor) -> Tensor:
    """Reshape [B, key heads, rows, d] to the leading axes of `queries`, with heads concatenated."""
    group_size = queries.shape[-2] // attn_output.shape[1]
    by_token = attn_output.unflatten(2, (-1, group_size)).transpose(1, 2)
    return by_token.reshape(*queries.shape[:-2], -1)


def _last_unseen_mask(kv_cache: KeyValues) -> Tensor:
    """Return the "last unseen" mask [B, P, P], which is true where a query attends to a key."""
    assert kv_cache.lengths is not None
    token = torch.arange(kv_cache.keys.shape[1], device=kv_cache.keys.device)
    last_token = kv_cache.lengths[:, None] - 1
    visible_length = torch.where(token < last_token, last_token, last_token + 1)
    return token < visible_length[..., None]


def _attention_mask(kv_cache: KeyValues) -> Tensor:
    """Return a mask [B, P] that is true for the cache's tokens and false for its padding."""
    assert kv_cache.lengths is not None
    return (
        torch.arange(kv_cache.keys.shape[1], device=kv_cache.keys.device)
        < kv_cache.lengths[:, None]
    )

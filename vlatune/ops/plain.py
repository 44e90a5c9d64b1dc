"""The operations in plain torch: what CPUs and ONNX run, and what the kernels are checked against.

Shapes: B observations, K samples of each, S tokens, P tokens in a KV cache, and heads of size d.
Activations are [B, S, width] or [B, K, S, width]. The residual stream is always float32.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.ops.float8 import Float8Linear

Activation = Literal["gelu", "silu"]  # GELU in its tanh approximation
# Which of its own sequence's tokens a query may see. With "first alone", the first token sees
# only itself and the others see all.
Mask = Literal["all", "causal", "first alone"]
Matrix = nn.Linear | Float8Linear


class Norm(NamedTuple):
    """A layer norm or, if it is not `centered`, an RMS norm. Its tensors are float32 [width]."""

    scale: Tensor | None
    shift: Tensor | None
    eps: float
    centered: bool


class Heads(NamedTuple):
    queries: int
    keys: int  # there are as many value heads
    size: int


class Rope(NamedTuple):
    """The angles of a rotary position embedding: [S, d / 2], or [B, 1, S, d / 2]."""

    cos: Tensor
    sin: Tensor


class KeyValues(NamedTuple):
    """Keys and values [..., tokens, key heads, d]."""

    keys: Tensor
    values: Tensor
    lengths: Tensor | None = None  # [B]; the tokens past a row's length are padding


class PlainOps:
    name = "plain"

    def linear(self, x: Tensor, layer: Matrix, activation: Activation | None = None) -> Tensor:
        """Apply a layer in its own precision."""
        out = layer(x) if isinstance(layer, Float8Linear) else layer(x.to(layer.weight.dtype))
        return activate(out, activation) if activation else out

    def update(self, x: Tensor, layer: nn.Linear) -> Tensor:
        """Apply the layer that ends a branch. Only `add` and `add_and_norm` may read the result."""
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

        `head_norm` is an RMS norm of each query and key head. Its scale has a row for each of them.
        """
        qkv = self.linear(x, layer).unflatten(-1, (-1, heads.size))
        qk, values = qkv.split([heads.queries + heads.keys, heads.keys], dim=-2)
        if head_norm is not None:
            assert head_norm.scale is not None
            qk = F.rms_norm(qk.float(), (heads.size,), eps=head_norm.eps) * head_norm.scale
        if rope is not None:
            qk = rotate(qk, rope).to(values.dtype)
        queries, keys = qk.split([heads.queries, heads.keys], dim=-2)
        return queries, KeyValues(keys, values)

    def attention(
        self,
        queries: Tensor,
        own: KeyValues | None = None,
        cache: KeyValues | None = None,
        mask: Mask = "all",
    ) -> Tensor:
        """Attend to a sequence's `own` tokens, to a `cache` that its K samples share, or to both.

        Returns the heads side by side, [..., S, query heads · d].
        """
        if cache is None:
            assert own is not None
            return _attend_to_own(queries, own, mask)
        if own is None:
            return _attend_to_cache(queries, cache)
        return _attend_to_both(queries, own, cache, mask)

    def mlp(self, x: Tensor, up: nn.Linear, down: nn.Linear) -> Tensor:
        """The update down(GELU(up(x)))."""
        return self.update(self.linear(x, up, "gelu"), down)

    def gated_mlp(self, x: Tensor, gate_up: Matrix, down: Matrix, activation: Activation) -> Tensor:
        """The update down(activation(gate) · up). `gate_up` has the gate's rows first."""
        if isinstance(gate_up, Float8Linear):
            gate, up = gate_up(x).float().chunk(2, dim=-1)
            return down(activate(gate, activation) * up)
        # With the weights on the left, a CPU's BLAS is a quarter faster on these wide products.
        gate, up = (gate_up.weight @ x.flatten(0, -2).T).chunk(2)
        hidden = activate(gate, activation).mul_(up).T.contiguous()
        return (down.weight @ hidden.T).T.view_as(x)


def activate(x: Tensor, activation: Activation) -> Tensor:
    return F.gelu(x, approximate="tanh") if activation == "gelu" else F.silu(x)


def normalize(x: Tensor, norm: Norm) -> Tensor:
    if norm.centered:
        return F.layer_norm(x, x.shape[-1:], norm.scale, norm.shift, norm.eps)
    scaled = F.rms_norm(x, x.shape[-1:], norm.scale, norm.eps)
    return scaled if norm.shift is None else scaled + norm.shift


def rotate(x: Tensor, rope: Rope) -> Tensor:
    """Apply a rotary position embedding to x [..., S, heads, d]. The result is float32."""
    cos = rope.cos[..., None, :]
    sin = rope.sin[..., None, :]
    first, second = x.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def _attend_to_own(queries: Tensor, own: KeyValues, mask: Mask) -> Tensor:
    assert mask != "first alone", "only the action expert has this mask, and it has a cache"
    q, k, v = (part.flatten(0, -4).transpose(1, 2) for part in (queries, own.keys, own.values))
    group = q.shape[1] // k.shape[1]
    if group > 1:
        k = k.repeat_interleave(group, dim=1)
        v = v.repeat_interleave(group, dim=1)
    attended = F.scaled_dot_product_attention(q, k, v, is_causal=mask == "causal")
    return attended.transpose(1, 2).reshape(*queries.shape[:-2], -1)


def _attend_to_cache(queries: Tensor, cache: KeyValues) -> Tensor:
    keys = cache.keys.transpose(1, 2)
    values = cache.values.transpose(1, 2)
    visible = None if cache.lengths is None else _visible(cache)[:, None, None]
    q = _by_key_head(queries, keys.shape[1]).flatten(2, -2)
    return _by_token(F.scaled_dot_product_attention(q, keys, values, visible), queries)


def _attend_to_both(queries: Tensor, own: KeyValues, cache: KeyValues, mask: Mask) -> Tensor:
    """The cache is read where it lies, and is not copied for each sample or each solver step."""
    _, samples, tokens, heads, size = queries.shape
    _, cached, key_heads, _ = cache.keys.shape
    q = _by_key_head(queries * size**-0.5, key_heads).flatten(3, 4)  # [B, key heads, K, rows, d]

    on_cache = (q.flatten(2, 3) @ cache.keys.permute(0, 2, 3, 1)).unflatten(2, (samples, -1))
    if cache.lengths is not None:
        on_cache = on_cache.masked_fill(~_visible(cache)[:, None, None, None], -torch.inf)
    on_own = q @ own.keys.permute(0, 3, 1, 4, 2)
    if mask != "all":
        key_token = torch.arange(tokens, device=q.device)
        query_token = key_token.repeat_interleave(heads // key_heads)[:, None]
        blocked = key_token > query_token
        if mask == "first alone":
            blocked = blocked & (query_token == 0)
        on_own = on_own.masked_fill(blocked, -torch.inf)

    weights = torch.cat([on_cache, on_own], dim=-1).softmax(-1, dtype=torch.float32).to(q.dtype)
    from_cache = weights[..., :cached].flatten(2, 3) @ cache.values.transpose(1, 2)
    from_own = weights[..., cached:] @ own.values.permute(0, 3, 1, 2, 4)
    return _by_token(from_cache + from_own.flatten(2, 3), queries)


def _by_key_head(queries: Tensor, key_heads: int) -> Tensor:
    """[B, ..., heads, d] as [B, key heads, ..., group, d], so that no key head is repeated."""
    return queries.unflatten(-2, (key_heads, -1)).movedim(-3, 1)


def _by_token(attended: Tensor, queries: Tensor) -> Tensor:
    """[B, key heads, rows, d] in the shape of `queries`, with the heads side by side."""
    group = queries.shape[-2] // attended.shape[1]
    by_token = attended.unflatten(2, (-1, group)).transpose(1, 2)
    return by_token.reshape(*queries.shape[:-2], -1)


def _visible(cache: KeyValues) -> Tensor:
    """[B, P]: false for padding."""
    assert cache.lengths is not None
    return torch.arange(cache.keys.shape[1], device=cache.keys.device) < cache.lengths[:, None]

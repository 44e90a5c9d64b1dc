"""The operations of plain.py as Triton kernels, with cuBLAS for the products where it is faster."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vlatune.ops.float8 import Float8Linear
from vlatune.ops.kernels import attention, rowwise
from vlatune.ops.launcher import KernelLauncher, Launch, block_size, ceil_div, num_rows
from vlatune.ops.plain import Activation, Heads, KeyValues, Mask, Matrix, Norm, PlainOps, Rope
from vlatune.ops.tiles import Epilogue, Tiles

__all__ = ["FusedOps", "Launch"]

MAX_ATTENTION_SPLITS = 16


class FusedOps(PlainOps):
    """The GPU version of `PlainOps`, whose docstrings give each method's shapes.

    One shape differs: an update has an extra leading axis of partial sums, which `add` and
    `add_and_norm` sum over.

    Args:
        tiles: The kernels' block sizes for this GPU.
        min_size: The lowest size class to use. Smaller inputs then run that class's kernels, so
            one observation is enough to compile and check the kernels of every class.
        launcher: Called with each `Launch`. Replace it to collect launches without running them.
    """

    name = "fused"

    def __init__(
        self, tiles: Tiles, min_size: int = 0, launcher: Callable[[Launch], Any] = Launch.run
    ) -> None:
        self._tiles = tiles
        self._kernels = KernelLauncher(tiles, min_size, launcher)

    def linear(self, x: Tensor, layer: Matrix, activation: Activation | None = None) -> Tensor:
        """Apply a linear layer, and then the activation, if any."""
        assert isinstance(layer, nn.Linear)
        epilogue: Epilogue = "activation" if activation else "linear"
        return self._kernels.linear(x, layer, epilogue, activation)[0]  # it has only one split

    def update(self, x: Tensor, layer: nn.Linear) -> Tensor:
        """Apply a branch's last linear layer, and return partial sums [splits, ..., outputs]."""
        return self._kernels.linear(x, layer, "update")

    def add(self, x: Tensor, update: Tensor | None) -> Tensor:
        """Add an update's partial sums to the residual stream."""
        return x if update is None else x + update.sum(dim=0, dtype=torch.float32)

    def add_and_norm(
        self,
        x: Tensor,
        update: Tensor | None,
        norm: Norm,
        dtype: torch.dtype,
        gate: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return x + gate · update and its normalized copy in `dtype`, from one kernel."""
        x = x.contiguous()
        width = x.shape[-1]
        residual = x if update is None else torch.empty_like(x)
        normed = torch.empty_like(x, dtype=dtype)
        self._kernels.launch(
            rowwise.add_and_norm,
            (num_rows(x),),
            self._tiles.rowwise(self._kernels.size_class(x), "norm", width),
            (x, update, gate, norm.scale, norm.shift, residual, normed, norm.eps),
            WIDTH=width,
            BLOCK=block_size(width),
            SPLITS=0 if update is None else len(update),
            CENTERED=norm.centered,
        )
        return residual, normed

    def qkv_rope(
        self,
        x: Tensor,
        layer: nn.Linear,
        heads: Heads,
        rope: Rope | None = None,
        head_norm: Norm | None = None,
    ) -> tuple[Tensor, KeyValues]:
        """Project x to queries, keys and values, with RoPE in the same kernel where possible."""
        if rope is None:
            assert head_norm is None
            return _split_heads(self.linear(x, layer), heads)
        if head_norm is None:
            tile = self._kernels.matmul_tile(x, layer, "rope")
            if tile.kernel == "matmul":
                qkv = self._kernels.matmul(x, layer, tile, "rope", heads=heads, rope=rope)[0]
                return _split_heads(qkv, heads)
        return self._kernels.rope(self.linear(x, layer), heads, rope, head_norm)

    def attention(
        self,
        queries: Tensor,
        self_kv: KeyValues | None = None,
        kv_cache: KeyValues | None = None,
        mask: Mask = "all",
    ) -> Tensor:
        """Run flash attention over the queries' own sequence, a KV cache, or both."""
        num_tokens, num_heads, head_dim = queries.shape[-3:]
        num_sequences = queries.shape[:-3].numel()
        num_outputs = num_sequences * num_tokens * num_heads
        if kv_cache is None:
            assert self_kv is not None
            key_source = "own"
            num_kv_heads = self_kv.keys.shape[-2]
            cache_length = 0
        else:
            key_source = "cache" if self_kv is None else "both"
            num_kv_heads = kv_cache.keys.shape[-2]
            cache_length = kv_cache.keys.shape[1]
        size_class = self._kernels.size_class(queries.flatten(-2))
        tile = self._tiles.attention(size_class, key_source, head_dim)

        out = queries.new_empty(*queries.shape[:-2], num_heads * head_dim)
        span = cache_length
        splits = 1
        split_outputs = out
        log_sums = None
        if cache_length and tile.span:
            # Divide the cache among several programs, and keep one split for `self_kv`.
            span = tile.span * ceil_div(cache_length, tile.span * (MAX_ATTENTION_SPLITS - 1))
            splits = ceil_div(cache_length, span)
            if self_kv is not None:
                splits += 1
            split_outputs = queries.new_empty(splits, num_outputs, head_dim)
            log_sums = queries.new_empty(splits, num_outputs, dtype=torch.float32)

        self_tensors = (self_kv.keys, self_kv.values) if self_kv else (None, None)
        cache_tensors = kv_cache or (None, None, None)  # keys, values and lengths
        row_blocks = ceil_div(num_tokens * num_heads // num_kv_heads, tile.queries)
        self._kernels.launch(
            attention.attention,
            (num_sequences * row_blocks, num_kv_heads, splits),
            tile,
            (queries, *self_tensors, *cache_tensors, split_outputs, log_sums),
            tokens=num_tokens,
            causal_tokens={"first alone": 1, "causal": num_tokens}.get(mask, 0),
            samples=1 if kv_cache is None else num_sequences // len(kv_cache.keys),
            cached=cache_length,
            span=span,
            outputs=num_outputs,
            cache_batch_stride=0 if kv_cache is None else kv_cache.keys.stride(0),
            QUERY_STRIDE=queries.stride(-3),
            OWN_STRIDE=0 if self_kv is None else self_kv.keys.stride(-3),
            CACHE_STRIDE=0 if kv_cache is None else kv_cache.keys.stride(1),
            HEADS=num_heads,
            KEY_HEADS=num_kv_heads,
            SIZE=head_dim,
            BLOCK_SIZE=block_size(head_dim),
            BLOCK_M=tile.queries,
            BLOCK_N=tile.keys,
            LAST_UNSEEN=mask == "last unseen",
        )
        if log_sums is not None:
            self._kernels.launch(
                attention.combine,
                (num_outputs,),
                self._tiles.rowwise(size_class, "combine", head_dim),
                (split_outputs, log_sums, out, splits),
                SIZE=head_dim,
                BLOCK_SIZE=block_size(head_dim),
                MAX_SPLITS=MAX_ATTENTION_SPLITS,
            )
        return out

    def gated_mlp(self, x: Tensor, gate_up: Matrix, down: Matrix, activation: Activation) -> Tensor:
        """Run a gated MLP, in FP8 if its matrices are, and return its update."""
        if isinstance(gate_up, nn.Linear) and isinstance(down, nn.Linear):
            hidden_states = self._kernels.linear(x, gate_up, "gated", activation)[0]
            return self.update(hidden_states, down)
        assert isinstance(gate_up, Float8Linear) and isinstance(down, Float8Linear)
        gate_and_up = self._kernels.float8_linear(x, gate_up)
        return self._kernels.float8_linear(gate_and_up, down, activation)[None]


def _split_heads(qkv: Tensor, heads: Heads) -> tuple[Tensor, KeyValues]:
    """Split a QKV projection [..., S, all heads · d] into views of its queries, keys and values."""
    by_head = qkv.unflatten(-1, (-1, heads.size))
    queries, keys, values = by_head.split([heads.queries, heads.keys, heads.keys], dim=-2)
    return queries, KeyValues(keys, values)

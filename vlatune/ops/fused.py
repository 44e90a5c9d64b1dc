"""The operations as Triton kernels, with cuBLAS for the products on which it is faster."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from triton.tools.tensor_descriptor import TensorDescriptor

from vlatune.ops.float8 import FLOAT8, Float8Linear
from vlatune.ops.kernels import attention, matmul, rowwise
from vlatune.ops.kernels.common import LINE_BYTES
from vlatune.ops.plain import Activation, Heads, KeyValues, Mask, Matrix, Norm, PlainOps, Rope
from vlatune.ops.tiles import AttentionTile, Epilogue, MatmulTile, RowTile, Tiles, size_class

MAX_ATTENTION_SPLITS = 16
SMALLEST_BLOCK = 16  # of a product on the tensor cores
ACTIVATION_BLOCK = 2048


class Launch(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]

    def run(self) -> None:
        self.kernel[self.grid](*self.arguments, **self.options)

    def signature(self) -> Hashable:
        """Equal for launches that share one compiled kernel."""
        types = [_type_of(argument) for argument in self.arguments]
        fixed = [item for item in self.options.items() if item[0].isupper() or "num_" in item[0]]
        return self.kernel, *types, *fixed


class FusedOps(PlainOps):
    """An update from these operations has one more axis in front, which holds partial sums.

    With `min_size`, small inputs take the kernels of that size class, so that one observation is
    enough to compile and check them all. `launcher` can collect launches and not run them.
    """

    name = "fused"

    def __init__(
        self, tiles: Tiles, min_size: int = 0, launcher: Callable[[Launch], Any] = Launch.run
    ) -> None:
        self._tiles = tiles
        self._min_size = min_size
        self._launcher = launcher

    def linear(self, x: Tensor, layer: Matrix, activation: Activation | None = None) -> Tensor:
        assert isinstance(layer, nn.Linear)
        return self._product(x, layer, "activation" if activation else "linear", activation)[0]

    def update(self, x: Tensor, layer: nn.Linear) -> Tensor:
        return self._product(x, layer, "update")

    def add(self, x: Tensor, update: Tensor | None) -> Tensor:
        return x if update is None else x + update.sum(dim=0, dtype=torch.float32)

    def add_and_norm(
        self,
        x: Tensor,
        update: Tensor | None,
        norm: Norm,
        dtype: torch.dtype,
        gate: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        width = x.shape[-1]
        total = x if update is None else torch.empty_like(x)
        normed = torch.empty_like(x, dtype=dtype)
        self._launch(
            rowwise.add_and_norm,
            (_rows(x),),
            self._tiles.rowwise(self._size(x), "norm", width),
            (x, update, gate, norm.scale, norm.shift, total, normed, norm.eps),
            WIDTH=width,
            BLOCK=_block(width),
            SPLITS=0 if update is None else len(update),
            CENTERED=norm.centered,
        )
        return total, normed

    def qkv_rope(
        self,
        x: Tensor,
        layer: nn.Linear,
        heads: Heads,
        rope: Rope | None = None,
        head_norm: Norm | None = None,
    ) -> tuple[Tensor, KeyValues]:
        if rope is None:
            assert head_norm is None
            qkv = self.linear(x, layer)
        elif head_norm is None and (tile := self._tile(x, layer, "rope")).kernel == "matmul":
            qkv = self._matmul(x, layer, tile, "rope", heads=heads, rope=rope)[0]
        else:
            return self._rope(self.linear(x, layer), heads, rope, head_norm)
        by_head = qkv.unflatten(-1, (-1, heads.size))
        queries, keys, values = by_head.split([heads.queries, heads.keys, heads.keys], dim=-2)
        return queries, KeyValues(keys, values)

    def attention(
        self,
        queries: Tensor,
        own: KeyValues | None = None,
        cache: KeyValues | None = None,
        mask: Mask = "all",
    ) -> Tensor:
        tokens, heads, head_size = queries.shape[-3:]
        sequences = queries.shape[:-3].numel()
        key_heads = next(part for part in (own, cache) if part is not None).keys.shape[-2]
        size = self._size(queries.flatten(-2))
        kind = "own" if cache is None else "cache" if own is None else "both"
        tile = self._tiles.attention(size, kind, head_size)

        cached = 0 if cache is None else cache.keys.shape[1]
        span = cached
        splits = 1
        out = parts = queries.new_empty(*queries.shape[:-2], heads * head_size)
        outputs = sequences * tokens * heads
        log_sums = None
        if cached and tile.span:
            span = tile.span * _ceil_div(cached, tile.span * (MAX_ATTENTION_SPLITS - 1))
            splits = _ceil_div(cached, span) + (own is not None)
            parts = queries.new_empty(splits, outputs, head_size)
            log_sums = queries.new_empty(splits, outputs, dtype=torch.float32)

        row_blocks = _ceil_div(tokens * heads // key_heads, tile.queries)
        self._launch(
            attention.attention,
            (sequences * row_blocks, key_heads, splits),
            tile,
            (queries, *(own or (None, None))[:2], *(cache or (None, None, None)), parts, log_sums),
            tokens=tokens,
            causal_tokens={"all": 0, "first alone": 1, "causal": tokens}[mask],
            samples=1 if cache is None else sequences // len(cache.keys),
            cached=cached,
            span=span,
            outputs=outputs,
            cache_batch_stride=0 if cache is None else cache.keys.stride(0),
            QUERY_STRIDE=queries.stride(-3),
            OWN_STRIDE=0 if own is None else own.keys.stride(-3),
            CACHE_STRIDE=0 if cache is None else cache.keys.stride(1),
            HEADS=heads,
            KEY_HEADS=key_heads,
            SIZE=head_size,
            BLOCK_SIZE=_block(head_size),
            BLOCK_M=tile.queries,
            BLOCK_N=tile.keys,
        )
        if log_sums is not None:
            self._launch(
                attention.combine,
                (outputs,),
                self._tiles.rowwise(size, "combine", head_size),
                (parts, log_sums, out, splits),
                SIZE=head_size,
                BLOCK_SIZE=_block(head_size),
                MAX_SPLITS=MAX_ATTENTION_SPLITS,
            )
        return out

    def gated_mlp(self, x: Tensor, gate_up: Matrix, down: Matrix, activation: Activation) -> Tensor:
        if isinstance(gate_up, nn.Linear) and isinstance(down, nn.Linear):
            return self.update(self._product(x, gate_up, "gated", activation)[0], down)
        assert isinstance(gate_up, Float8Linear) and isinstance(down, Float8Linear)
        both = self._float8_product(x, gate_up)
        return self._float8_product(both, down, activation)[None]

    def _product(
        self, x: Tensor, layer: nn.Linear, epilogue: Epilogue, activation: Activation | None = None
    ) -> Tensor:
        """Returns [splits, ..., outputs]. Only an update is ever split."""
        x = x.to(layer.weight.dtype).contiguous()
        tile = self._tile(x, layer, epilogue)
        if tile.kernel == "matmul":
            return self._matmul(x, layer, tile, epilogue, activation)
        if tile.kernel == "streamed":
            return self._streamed(x, layer, tile, epilogue == "gated", activation)[None]
        out = layer(x)
        if activation:
            out = self._activate(out, activation, epilogue == "gated")
        return out[None]

    def _matmul(
        self,
        x: Tensor,
        layer: nn.Linear,
        tile: MatmulTile,
        epilogue: Epilogue,
        activation: Activation | None = None,
        heads: Heads | None = None,
        rope: Rope | None = None,
    ) -> Tensor:
        outputs, inputs = layer.weight.shape
        width = outputs // 2 if epilogue == "gated" else outputs
        dtype = torch.float32 if epilogue == "update" else x.dtype
        out = x.new_empty(tile.splits, *x.shape[:-1], width, dtype=dtype)
        rows = _rows(x)
        lines = _ceil_div(inputs * x.itemsize, tile.splits * LINE_BYTES.value)
        is_prefetched = tile.overlap != "none" and self._size(x) == 0
        self._launch(
            matmul.matmul,
            (_ceil_div(rows, tile.rows), _ceil_div(outputs, tile.columns), tile.splits),
            tile,
            (x, layer.weight, layer.bias, out, *(rope or (None, None)), rows),
            tokens=x.shape[-2],
            rows_per_table=_rows_per_table(x, rope),
            INPUTS=inputs,
            OUTPUTS=outputs,
            EPILOGUE=epilogue,
            ACTIVATION=activation,
            PAIR_GAP=heads.size // 2 if heads else outputs - width,
            ROTATED_HEADS=heads.queries + heads.keys if heads else 0,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.columns,
            BLOCK_K=tile.depth,
            SPLITS=tile.splits,
            PREFETCH_LINES=_power_of_two(lines) if is_prefetched else 0,
        )
        return out

    def _streamed(
        self,
        x: Tensor,
        layer: nn.Linear,
        tile: MatmulTile,
        is_gated: bool,
        activation: Activation | None,
    ) -> Tensor:
        halves = 2 if is_gated else 1
        weight = layer.weight.unflatten(0, (halves, -1))
        _, outputs, inputs = weight.shape
        out = x.new_empty(*x.shape[:-1], outputs)
        columns = tile.columns // halves
        programs = self._tiles.gpu.multiprocessors
        self._launch(
            matmul.streamed_matmul,
            (programs,),
            tile,
            (
                TensorDescriptor.from_tensor(x.flatten(0, -2), [tile.rows, tile.depth]),
                TensorDescriptor.from_tensor(weight, [halves, columns, tile.depth]),
                layer.bias,
                TensorDescriptor.from_tensor(out.flatten(0, -2), [tile.rows, columns]),
                _rows(x),
            ),
            INPUTS=inputs,
            OUTPUTS=outputs,
            GATED=is_gated,
            ACTIVATION=activation,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.columns,
            BLOCK_K=tile.depth,
            PROGRAMS=programs,
        )
        return out

    def _rope(
        self, qkv: Tensor, heads: Heads, rope: Rope, head_norm: Norm | None
    ) -> tuple[Tensor, KeyValues]:
        queries = qkv.new_empty(*qkv.shape[:-1], heads.queries, heads.size)
        both = qkv.new_empty(*qkv.shape[:-1], 2 * heads.keys, heads.size)
        self._launch(
            rowwise.rope,
            (_rows(qkv),),
            self._tiles.rowwise(self._size(qkv), "rope", qkv.shape[-1]),
            (qkv, *rope, head_norm and head_norm.scale, queries, both),
            eps=head_norm.eps if head_norm else 0.0,
            tokens=qkv.shape[-2],
            rows_per_table=_rows_per_table(qkv, rope),
            QUERY_HEADS=heads.queries,
            KEY_HEADS=heads.keys,
            HALF=heads.size // 2,
            BLOCK_HEADS=_power_of_two(heads.queries + 2 * heads.keys),
            BLOCK_HALF=_power_of_two(heads.size // 2),
        )
        return queries, KeyValues(*both.chunk(2, dim=-2))

    def _activate(
        self, x: Tensor, activation: Activation | None, is_gated: bool, scales: Tensor | None = None
    ) -> Tensor:
        """Given `scales` [rows] to fill, it also converts its result to FP8."""
        width = x.shape[-1] // 2 if is_gated else x.shape[-1]
        block = ACTIVATION_BLOCK if scales is None else _block(width)
        out = x.new_empty(*x.shape[:-1], width, dtype=x.dtype if scales is None else FLOAT8)
        self._launch(
            rowwise.activate,
            (_rows(x), _ceil_div(width, block)),
            self._tiles.rowwise(self._size(x), "activate", block),
            (x, out, scales),
            WIDTH=width,
            GATED=is_gated,
            ACTIVATION=activation,
            BLOCK=block,
        )
        return out

    def _float8_product(
        self, x: Tensor, layer: Float8Linear, gating: Activation | None = None
    ) -> Tensor:
        scales = x.new_empty(_rows(x), 1, dtype=torch.float32)
        values = self._activate(x, gating, gating is not None, scales).flatten(0, -2)
        out = torch._scaled_mm(
            values, layer.weight.T, scales, layer.scales, out_dtype=torch.bfloat16
        )
        return out.unflatten(0, x.shape[:-1])

    def _size(self, x: Tensor) -> int:
        return max(size_class(_rows(x)), self._min_size)

    def _tile(self, x: Tensor, layer: nn.Linear, epilogue: Epilogue) -> MatmulTile:
        if epilogue == "linear" and layer.weight.dtype == torch.float32:
            return self._tiles.float32_matmul(self._size(x), *layer.weight.shape)
        return self._tiles.matmul(self._size(x), epilogue, *layer.weight.shape)

    def _launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        tile: MatmulTile | AttentionTile | RowTile,
        arguments: tuple[Any, ...],
        **options: Any,
    ) -> None:
        options["num_warps"] = tile.warps
        options["enable_fp_fusion"] = True
        options["OVERLAP"] = tile.overlap
        if tile.overlap != "none":
            options["launch_pdl"] = True
        if not isinstance(tile, RowTile):
            options["num_stages"] = tile.stages
        self._launcher(Launch(kernel, grid, arguments, options))


def _type_of(argument: Any) -> object:
    if isinstance(argument, TensorDescriptor):
        argument = argument.base
    return argument.dtype if isinstance(argument, Tensor) else type(argument)


def _rows(x: Tensor) -> int:
    return x.shape[:-1].numel()


def _rows_per_table(x: Tensor, rope: Rope | None) -> int:
    """How many consecutive rows of x share one observation's angles."""
    return _rows(x) // (rope.cos.shape[:-2].numel() if rope else 1)


def _ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _block(width: int) -> int:
    return max(_power_of_two(width), SMALLEST_BLOCK)

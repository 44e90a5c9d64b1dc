"""Launches the Triton kernels for `FusedOps`: picks a tile, allocates outputs, passes arguments.

A tile is a kernel's block sizes, and a size class groups inputs by their number of rows. An
epilogue is the operation that follows a matrix product in the same kernel. See tiles.py.
"""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from triton.tools.tensor_descriptor import TensorDescriptor

from vlatune.ops.float8 import FLOAT8, Float8Linear
from vlatune.ops.kernels import matmul, rowwise
from vlatune.ops.kernels.common import LINE_BYTES
from vlatune.ops.plain import Activation, Heads, KeyValues, Norm, Rope
from vlatune.ops.tiles import (
    AttentionTile,
    Epilogue,
    MatmulTile,
    RowTile,
    Tiles,
    next_power_of_two,
    size_class,
)

MIN_BLOCK = 16  # the smallest side of a product on the tensor cores
ACTIVATION_BLOCK = 2048  # columns per program of the activation kernel


class Launch(NamedTuple):
    """A call of a Triton kernel, held as a value so that it can be run, or only compiled."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]  # the keyword arguments

    def run(self) -> None:
        """Queue the kernel on the GPU."""
        self.kernel[self.grid](*self.arguments, **self.options)

    def signature(self) -> Hashable:
        """Return a key that is equal for launches that share one compiled kernel."""
        types = [_argument_type(argument) for argument in self.arguments]
        constants = [
            (name, value)
            for name, value in self.options.items()
            if name.isupper() or "num_" in name
        ]
        return self.kernel, *types, *constants


class KernelLauncher:
    """Builds the `Launch` of each kernel and hands it to `on_launch`. See `FusedOps`."""

    def __init__(self, tiles: Tiles, min_size: int, on_launch: Callable[[Launch], Any]) -> None:
        self._tiles = tiles
        self._min_size = min_size
        self._on_launch = on_launch

    def size_class(self, x: Tensor) -> int:
        """Return the size class whose tiles are used for the input x [..., width]."""
        return max(size_class(num_rows(x)), self._min_size)

    def matmul_tile(self, x: Tensor, layer: nn.Linear, epilogue: Epilogue) -> MatmulTile:
        """Return the tile for applying `layer` to x."""
        outputs, inputs = layer.weight.shape
        if epilogue == "linear" and layer.weight.dtype == torch.float32:
            return self._tiles.float32_matmul(self.size_class(x), outputs, inputs)
        return self._tiles.matmul(self.size_class(x), epilogue, outputs, inputs)

    def launch(
        self,
        kernel: Any,
        grid: tuple[int, ...],
        tile: MatmulTile | AttentionTile | RowTile,
        arguments: tuple[Any, ...],
        **options: Any,
    ) -> None:
        """Launch `kernel` on `grid`, adding the launch options that `tile` holds."""
        options["num_warps"] = tile.warps
        options["enable_fp_fusion"] = True
        options["OVERLAP"] = tile.overlap
        if tile.overlap != "none":
            options["launch_pdl"] = True  # programmatic dependent launch
        if not isinstance(tile, RowTile):
            options["num_stages"] = tile.stages
        self._on_launch(Launch(kernel, grid, arguments, options))

    def linear(
        self, x: Tensor, layer: nn.Linear, epilogue: Epilogue, activation: Activation | None = None
    ) -> Tensor:
        """Apply a linear layer and its epilogue, with the kernel that the tile names.

        The result is [splits, ..., outputs]. Only the "update" epilogue has more than one split.
        """
        x = x.to(layer.weight.dtype).contiguous()
        tile = self.matmul_tile(x, layer, epilogue)
        is_gated = epilogue == "gated"
        if tile.kernel == "matmul":
            return self.matmul(x, layer, tile, epilogue, activation)
        if tile.kernel == "streamed":
            return self._streamed_matmul(x, layer, tile, is_gated, activation)[None]
        out = layer(x)  # cuBLAS
        if activation:
            out = self._activate(out, activation, is_gated)
        return out[None]

    def float8_linear(
        self, x: Tensor, layer: Float8Linear, gate_activation: Activation | None = None
    ) -> Tensor:
        """Quantize x to FP8 and apply `layer` with cuBLAS.

        With `gate_activation`, x holds a gated MLP's two projections, which are combined first.
        """
        scales = x.new_empty(num_rows(x), 1, dtype=torch.float32)
        is_gated = gate_activation is not None
        quantized = self._activate(x, gate_activation, is_gated, scales).flatten(0, -2)
        out = torch._scaled_mm(
            quantized, layer.weight.T, scales, layer.scales, out_dtype=torch.bfloat16
        )
        return out.unflatten(0, x.shape[:-1])

    def matmul(
        self,
        x: Tensor,
        layer: nn.Linear,
        tile: MatmulTile,
        epilogue: Epilogue,
        activation: Activation | None = None,
        heads: Heads | None = None,
        rope: Rope | None = None,
    ) -> Tensor:
        """Launch the product kernel for few rows, and return [splits, ..., outputs].

        `heads` and `rope` are for the "rope" epilogue only.
        """
        outputs, inputs = layer.weight.shape
        width = outputs // 2 if epilogue == "gated" else outputs
        dtype = torch.float32 if epilogue == "update" else x.dtype
        out = x.new_empty(tile.splits, *x.shape[:-1], width, dtype=dtype)
        rows = num_rows(x)
        cos = rope.cos if rope else None
        sin = rope.sin if rope else None
        prefetch_lines = 0
        if tile.overlap != "none" and self.size_class(x) == 0:
            lines_per_split = ceil_div(inputs * x.itemsize, tile.splits * LINE_BYTES.value)
            prefetch_lines = next_power_of_two(lines_per_split)
        self.launch(
            matmul.matmul,
            (ceil_div(rows, tile.rows), ceil_div(outputs, tile.columns), tile.splits),
            tile,
            (x, layer.weight, layer.bias, out, cos, sin, rows),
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
            PREFETCH_LINES=prefetch_lines,
        )
        return out

    def rope(
        self, qkv: Tensor, heads: Heads, rope: Rope, head_norm: Norm | None
    ) -> tuple[Tensor, KeyValues]:
        """Split a QKV projection into heads, and apply `head_norm` and RoPE to queries and keys."""
        queries = qkv.new_empty(*qkv.shape[:-1], heads.queries, heads.size)
        keys_and_values = qkv.new_empty(*qkv.shape[:-1], 2 * heads.keys, heads.size)
        norm_scale = head_norm.scale if head_norm else None
        self.launch(
            rowwise.rope,
            (num_rows(qkv),),
            self._tiles.rowwise(self.size_class(qkv), "rope", qkv.shape[-1]),
            (qkv, rope.cos, rope.sin, norm_scale, queries, keys_and_values),
            eps=head_norm.eps if head_norm else 0.0,
            tokens=qkv.shape[-2],
            rows_per_table=_rows_per_table(qkv, rope),
            QUERY_HEADS=heads.queries,
            KEY_HEADS=heads.keys,
            HALF=heads.size // 2,
            BLOCK_HEADS=next_power_of_two(heads.queries + 2 * heads.keys),
            BLOCK_HALF=next_power_of_two(heads.size // 2),
        )
        keys, values = keys_and_values.chunk(2, dim=-2)
        return queries, KeyValues(keys, values)

    def _streamed_matmul(
        self,
        x: Tensor,
        layer: nn.Linear,
        tile: MatmulTile,
        is_gated: bool,
        activation: Activation | None,
    ) -> Tensor:
        """Launch the product kernel for many rows, and return [..., outputs]."""
        num_projections = 2 if is_gated else 1
        weight = layer.weight.unflatten(0, (num_projections, -1))
        _, outputs, inputs = weight.shape
        out = x.new_empty(*x.shape[:-1], outputs)
        columns = tile.columns // num_projections
        x_desc = TensorDescriptor.from_tensor(x.flatten(0, -2), [tile.rows, tile.depth])
        weight_desc = TensorDescriptor.from_tensor(weight, [num_projections, columns, tile.depth])
        out_desc = TensorDescriptor.from_tensor(out.flatten(0, -2), [tile.rows, columns])
        programs = self._tiles.gpu.multiprocessors
        self.launch(
            matmul.streamed_matmul,
            (programs,),
            tile,
            (x_desc, weight_desc, layer.bias, out_desc, num_rows(x)),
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

    def _activate(
        self, x: Tensor, activation: Activation | None, is_gated: bool, scales: Tensor | None = None
    ) -> Tensor:
        """Apply an activation. Given `scales` [rows] to fill, also quantize the result to FP8."""
        width = x.shape[-1] // 2 if is_gated else x.shape[-1]
        block = ACTIVATION_BLOCK if scales is None else block_size(width)
        dtype = x.dtype if scales is None else FLOAT8
        out = x.new_empty(*x.shape[:-1], width, dtype=dtype)
        self.launch(
            rowwise.activate,
            (num_rows(x), ceil_div(width, block)),
            self._tiles.rowwise(self.size_class(x), "activate", block),
            (x, out, scales),
            WIDTH=width,
            GATED=is_gated,
            ACTIVATION=activation,
            BLOCK=block,
        )
        return out


def num_rows(x: Tensor) -> int:
    """Return the number of rows (tokens) in x [..., width]."""
    return x.shape[:-1].numel()


def ceil_div(count: int, size: int) -> int:
    """Divide, rounding up."""
    return (count + size - 1) // size


def block_size(width: int) -> int:
    """Return the smallest block that covers `width` elements. Triton needs a power of two."""
    return max(next_power_of_two(width), MIN_BLOCK)


def _argument_type(argument: Any) -> object:
    """Return what Triton specializes a kernel on: a tensor's dtype, or another value's type."""
    if isinstance(argument, TensorDescriptor):
        argument = argument.base
    return argument.dtype if isinstance(argument, Tensor) else type(argument)


def _rows_per_table(x: Tensor, rope: Rope | None) -> int:
    """Return how many consecutive rows of x share one observation's RoPE table."""
    num_tables = rope.cos.shape[:-2].numel() if rope else 1
    return num_rows(x) // num_tables

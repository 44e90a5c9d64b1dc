"""How each kernel divides its work on a given GPU.

Tiles depend only on the card and on an operation's sizes. Nothing is timed at run time, so one
card always runs the same kernels and gives the same bits.
"""

import bisect
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import torch

from vlatune.ops import hopper

# An operation's size class is the number of these limits that its rows (tokens) exceed. Class 0 is
# a solver step at batch 1, and class 2 is pi's prefix at batch 1.
ROW_LIMITS = (64, 256, 1024, 4096)
SIZE_CLASSES = range(len(ROW_LIMITS) + 1)

Overlap = Literal["none", "early", "late"]  # see `wait_for_inputs`
Epilogue = Literal["linear", "activation", "update", "gated", "rope"]
Key = tuple[str | int, ...]


class Gpu(NamedTuple):
    capability: int  # 90 for sm_90
    multiprocessors: int

    @classmethod
    def of(cls, device: torch.device) -> Self:
        found = torch.cuda.get_device_properties(device)
        return cls(10 * found.major + found.minor, found.multi_processor_count)

    @property
    def has_bf16(self) -> bool:
        return self.capability >= 80

    @property
    def has_fp8(self) -> bool:
        return self.capability >= 89

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90


class MatmulTile(NamedTuple):
    kernel: Literal["cublas", "matmul", "streamed"]
    rows: int = 64
    columns: int = 32
    depth: int = 128
    splits: int = 1
    warps: int = 4
    stages: int = 3
    overlap: Overlap = "late"


class AttentionTile(NamedTuple):
    queries: int
    keys: int
    span: int = 0  # cached tokens per program, or 0 for all of them
    warps: int = 4
    stages: int = 2
    overlap: Overlap = "late"


class RowTile(NamedTuple):
    warps: int
    overlap: Overlap = "late"


def size_class(rows: int) -> int:
    return bisect.bisect_left(ROW_LIMITS, rows)


class Tiles:
    """Measured tiles where there are some, and otherwise ones that fit 99 KiB of shared memory."""

    def __init__(self, gpu: Gpu, measured: Mapping[Key, tuple[Any, ...]] | None = None) -> None:
        self.gpu = gpu
        if measured is None:
            measured = hopper.TILES if gpu.capability == 90 else {}
        self._measured = measured

    def matmul(self, size: int, epilogue: Epilogue, outputs: int, inputs: int) -> MatmulTile:
        tile = MatmulTile("cublas")
        if size == 0:
            splits = 1
            if epilogue == "update":  # enough programs for every multiprocessor
                wanted = self.gpu.multiprocessors * tile.columns // outputs
                splits = max(min(wanted, inputs // tile.depth, 8), 1)
            tile = MatmulTile("matmul", splits=1 << (splits.bit_length() - 1))
        return self.choose((epilogue, outputs, inputs, size), tile)

    def float32_matmul(self, size: int, outputs: int, inputs: int) -> MatmulTile:
        """For the small layers at either end of a step, on which cuBLAS takes four kernels."""
        tile = MatmulTile("cublas")
        if size == 0:
            side = 32 if outputs > 256 else 16
            tile = MatmulTile("matmul", side, side, depth=32 if inputs < 256 else 128)
        return self.choose(("float32", outputs, inputs, size), tile)

    def attention(self, size: int, keys: str, head_size: int) -> AttentionTile:
        """`keys` is "own", "cache" or "both"."""
        if head_size > 128:
            tile = AttentionTile(32, 32, span=128 if size == 0 else 0)
        else:
            tile = AttentionTile(16 if size == 0 else 64, 64)
        return self.choose(("attention", keys, head_size, size), tile)

    def rowwise(self, size: int, kernel: str, width: int) -> RowTile:
        warps = 1 << max(min(width // 512, 16), 1).bit_length() - 1
        return self.choose((kernel, width, size), RowTile(warps))

    def choose(self, key: Key, default: Any) -> Any:
        tile = type(default)(*self._measured.get(key, default))
        return tile if self.gpu.has_dependent_launch else tile._replace(overlap="none")

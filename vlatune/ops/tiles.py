"""Block sizes ("tiles") for the fused kernels: how each kernel divides its work on a given GPU.

A tile depends only on the GPU model and on the operation's sizes. Nothing is autotuned at run
time, so a GPU always runs the same kernels and gives the same bits.

A "program" is Triton's word for one block of threads, which computes one tile.
"""

import bisect
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, Self

import torch

from vlatune.ops import hopper

# Inputs are grouped into size classes by their number of rows (tokens): the class is the number of
# these limits that the input exceeds. At batch size 1, a solver step is in class 0 and pi's
# vision-language prefix is in class 2.
ROW_LIMITS = (64, 256, 1024, 4096)
SIZE_CLASSES = range(len(ROW_LIMITS) + 1)
MAX_MATMUL_SPLITS = 8
MAX_ROW_WARPS = 16

# When the next kernel may start while this one still runs. See `wait_for_inputs` in kernels/.
Overlap = Literal["none", "early", "late"]
# What follows a matrix product in the same kernel: nothing, an activation, nothing but with partial
# sums left for `add_and_norm`, a gated activation, or a rotary position embedding.
Epilogue = Literal["linear", "activation", "update", "gated", "rope"]
Key = tuple[str | int, ...]  # names an operation and its sizes; hopper.py lists the forms


class Gpu(NamedTuple):
    """The properties of an NVIDIA GPU that decide which kernels and tiles it uses."""

    capability: int  # the CUDA compute capability, such as 90 for sm_90
    multiprocessors: int

    @classmethod
    def of(cls, device: torch.device) -> Self:
        """Read the properties of a CUDA device."""
        properties = torch.cuda.get_device_properties(device)
        return cls(10 * properties.major + properties.minor, properties.multi_processor_count)

    @property
    def has_bf16(self) -> bool:
        """Whether the tensor cores support bf16 (Ampere and later)."""
        return self.capability >= 80

    @property
    def has_fp8(self) -> bool:
        """Whether the tensor cores support FP8 (Ada and later)."""
        return self.capability >= 89

    @property
    def has_dependent_launch(self) -> bool:
        """Whether a kernel can start before the previous one has finished (Hopper and later)."""
        return self.capability >= 90


class MatmulTile(NamedTuple):
    """The kernel and block sizes of a matrix product. cuBLAS ignores the sizes."""

    kernel: Literal["cublas", "matmul", "streamed"]
    rows: int = 64  # rows of the output per program
    columns: int = 32  # columns of the output per program
    depth: int = 128  # input features per iteration of a program's loop
    splits: int = 1  # programs that divide the input features, each giving a partial sum
    warps: int = 4  # Triton's num_warps
    stages: int = 3  # Triton's num_stages
    overlap: Overlap = "late"


class AttentionTile(NamedTuple):
    """The block sizes of the attention kernel."""

    queries: int  # queries per program
    keys: int  # keys per iteration of a program's loop
    span: int = 0  # KV cache tokens per program, or 0 for all of them
    warps: int = 4
    stages: int = 2
    overlap: Overlap = "late"


class RowTile(NamedTuple):
    """The launch options of a kernel that processes one row per program."""

    warps: int
    overlap: Overlap = "late"


def size_class(rows: int) -> int:
    """Return the size class of an input with this many rows (tokens)."""
    return bisect.bisect_left(ROW_LIMITS, rows)


class Tiles:
    """Chooses the tile for each operation on one GPU.

    A tile in `measured` takes precedence; that table defaults to hopper.py's on a Hopper GPU. All
    other operations get a default tile that fits in 99 KiB of shared memory.
    """

    def __init__(self, gpu: Gpu, measured: Mapping[Key, tuple[Any, ...]] | None = None) -> None:
        self.gpu = gpu
        if measured is None:
            measured = hopper.TILES if gpu.capability == 90 else {}
        self._measured = measured

    def matmul(
        self, size_class_index: int, epilogue: Epilogue, outputs: int, inputs: int
    ) -> MatmulTile:
        """Return the tile for a product with a weight matrix [outputs, inputs]."""
        tile = MatmulTile("cublas")
        if size_class_index == 0:
            tile = MatmulTile("matmul")
            if epilogue == "update":
                # Split the product until every multiprocessor has a program to run.
                splits_to_fill_gpu = self.gpu.multiprocessors * tile.columns // outputs
                splits = min(splits_to_fill_gpu, inputs // tile.depth, MAX_MATMUL_SPLITS)
                tile = tile._replace(splits=_previous_power_of_two(splits))
        return self.choose((epilogue, outputs, inputs, size_class_index), tile)

    def float32_matmul(self, size_class_index: int, outputs: int, inputs: int) -> MatmulTile:
        """Return the tile for one of the small float32 layers at either end of a solver step.

        cuBLAS launches four kernels for such a layer, where the Triton kernel needs one.
        """
        tile = MatmulTile("cublas")
        if size_class_index == 0:
            side = 32 if outputs > 256 else 16
            tile = MatmulTile("matmul", side, side, depth=32 if inputs < 256 else 128)
        return self.choose(("float32", outputs, inputs, size_class_index), tile)

    def attention(self, size_class_index: int, key_source: str, head_size: int) -> AttentionTile:
        """Return the attention tile. `key_source` is "own" (self-attention), "cache" or "both"."""
        if head_size > 128:
            tile = AttentionTile(32, 32, span=128 if size_class_index == 0 else 0)
        else:
            tile = AttentionTile(16 if size_class_index == 0 else 64, 64)
        return self.choose(("attention", key_source, head_size, size_class_index), tile)

    def rowwise(self, size_class_index: int, kernel: str, width: int) -> RowTile:
        """Return the tile for the named row-wise kernel, on rows of `width` elements."""
        warps = _previous_power_of_two(min(width // 512, MAX_ROW_WARPS))
        return self.choose((kernel, width, size_class_index), RowTile(warps))

    def choose(self, key: Key, default: Any) -> Any:
        """Return the measured tile for `key` or else `default`, without overlap on older GPUs."""
        tile = type(default)(*self._measured.get(key, default))
        return tile if self.gpu.has_dependent_launch else tile._replace(overlap="none")


def next_power_of_two(count: int) -> int:
    """Round `count` up to a power of two."""
    return 1 << (count - 1).bit_length()


def _previous_power_of_two(count: int) -> int:
    """Round `count` down to a power of two, but not below 1."""
    return 1 << (max(count, 1).bit_length() - 1)

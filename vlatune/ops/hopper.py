"""Tuned tiles (block sizes) for NVIDIA's H100 and H200, where they differ from tiles.py's.

`benchmarks/tune_tiles.py` found them on an H200. Its timings for size classes 3 and 4 varied by
several percent between runs, so the tiles for those classes are ones that were near the best in
both classes.

Each key ends with the size class (see tiles.py), and each value lists a tile's fields in order:

    (epilogue, outputs, inputs, size class): MatmulTile
    ("attention", source of the keys, head size, size class): AttentionTile
    (kernel, width, size class): RowTile

The fields are these, and any that a value leaves out keep their defaults:

    MatmulTile: (kernel, rows, columns, depth, splits, warps, stages, overlap)
    AttentionTile: (queries, keys, span, warps, stages, overlap)
    RowTile: (warps, overlap)
"""

from typing import Any

TILES: dict[tuple[str | int, ...], tuple[Any, ...]] = {
    # pi's solver step at batch 1
    ("norm", 1024, 0): (16,),
    ("rope", 2560, 1024, 0): ("matmul", 64, 32, 128, 1, 4, 4),
    ("attention", "both", 256, 0): (32, 64, 64, 8, 1),
    ("combine", 256, 0): (1, "early"),
    ("update", 1024, 2048, 0): ("matmul", 64, 32, 64, 4, 4, 6),
    ("gated", 8192, 1024, 0): ("matmul", 64, 64, 128, 1, 4, 4),
    ("update", 1024, 4096, 0): ("matmul", 64, 64, 128, 8, 4, 4),
    # pi's solver step at larger batch sizes
    ("norm", 1024, 1): (8,),
    ("rope", 2560, 1024, 1): ("matmul", 128, 64, 64, 1, 4, 6, "early"),
    ("attention", "both", 256, 1): (64, 32, 192, 4, 3),
    ("update", 1024, 2048, 1): ("matmul", 64, 64, 128, 2, 4, 4, "early"),
    ("gated", 8192, 1024, 1): ("matmul", 64, 128, 64, 1, 4, 4),
    ("update", 1024, 4096, 1): ("matmul", 64, 128, 128, 4, 4, 4),
    ("norm", 1024, 2): (8,),
    ("rope", 2560, 1024, 2): ("matmul", 64, 64, 128, 1, 4, 4),
    ("attention", "both", 256, 2): (64, 64, 0, 4, 3),
    ("gated", 8192, 1024, 2): ("streamed", 128, 128, 64, 1, 8, 5),
    ("norm", 1024, 3): (8,),
    ("rope", 2560, 1024, 3): ("matmul", 64, 128, 64, 1, 4, 4),
    ("attention", "both", 256, 3): (128, 32, 0, 8, 3),
    ("gated", 8192, 1024, 3): ("streamed", 64, 256, 64, 1, 4, 5),
    ("update", 1024, 4096, 3): ("streamed", 128, 128, 64, 1, 4, 5),
    ("attention", "both", 256, 4): (128, 32, 0, 8, 3),
    ("gated", 8192, 1024, 4): ("streamed", 128, 256, 64, 1, 8, 4),
    # pi's vision tower
    ("attention", "cache", 72, 2): (64, 32, 0, 4, 3),
    ("update", 1152, 1152, 2): ("streamed", 64, 128, 128, 1, 4, 4),
    ("attention", "cache", 72, 3): (64, 64, 0, 4, 3),
    ("attention", "cache", 72, 4): (64, 64, 0, 4, 3),
    # pi's language model
    ("attention", "cache", 256, 2): (64, 64, 0, 4, 3),
    ("gated", 32768, 2048, 2): ("streamed", 128, 256, 64, 1, 8, 4),
    ("attention", "cache", 256, 3): (128, 32, 0, 8, 3),
    ("gated", 32768, 2048, 3): ("streamed", 128, 256, 64, 1, 8, 4),
    ("attention", "cache", 256, 4): (128, 64, 0, 8, 2),
    ("gated", 32768, 2048, 4): ("streamed", 128, 256, 64, 1, 8, 4),
    # GR00T's solver step at batch 1
    ("norm", 1536, 0): (8,),
    ("linear", 1536, 1536, 0): ("matmul", 64, 16, 256, 1, 4, 3),
    ("linear", 4608, 1536, 0): ("matmul", 64, 64, 64, 1, 4, 6),
    ("attention", "cache", 48, 0): (64, 64, 0, 4, 3, "early"),
    ("attention", "own", 48, 0): (64, 64, 0, 4, 3),
    ("update", 1536, 1536, 0): ("matmul", 64, 32, 128, 6, 4, 3),
    ("activation", 6144, 1536, 0): ("matmul", 64, 32, 64, 1, 4, 6),
    ("update", 1536, 6144, 0): ("matmul", 64, 128, 128, 8, 4, 4, "early"),
}

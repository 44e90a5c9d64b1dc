"""Search the fused kernels' tiles on this GPU, and print them as vlatune/ops/hopper.py has them.

python benchmarks/tune_tiles.py FOLDER [--models pi05,groot] [--sizes 0,1,2,3,4] [--json FILE]

FOLDER holds the checkpoints that gpu.py saves. Each tile is timed in place, within a CUDA graph of
the prefix or the step, since a kernel's time depends on its neighbors and on what is in L2.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import numpy as np
import offline_triton
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

import vlatune
from vlatune.backends.examples import LONG_PROMPT
from vlatune.models.vla.cuda_graphs import GraphPool
from vlatune.ops import hopper
from vlatune.ops.fused import FusedOps
from vlatune.ops.plain import PlainOps
from vlatune.ops.tiles import AttentionTile, Gpu, MatmulTile, RowTile, Tiles

LAYERS = 6  # of each stack: enough that the weights never stay in L2
BATCHES = {"step": (1, 4, 12, 32), "prefix": (1, 4, 16)}
MIN_GAIN = 0.003
SHARED_MEMORY = 227 * 1024


class Recorded(Tiles):
    """A tile table that records which tile each operation gets."""

    def __init__(self, gpu, table):
        super().__init__(gpu, table)
        self.used = {}

    def choose(self, key, default):
        self.used[key] = super().choose(key, default)
        return self.used[key]


def matmul_candidates(epilogue, outputs, inputs, size, multiprocessors):
    """Yield the tiles worth trying for one matrix product. `size` is its size class."""
    if epilogue == "float32":
        yield MatmulTile("cublas")
        for rows, columns, depth in itertools.product((16, 32, 64), (16, 32), (32, 64, 128)):
            yield MatmulTile("matmul", rows, columns, depth)
        return
    splits = (1, 2, 3, 4, 5, 6, 8, 16) if epilogue == "update" else (1,)
    if size == 0:
        for columns, split in itertools.product((16, 32, 64, 128), splits):
            programs = outputs // columns * split
            span = inputs // split
            if not 0.35 <= programs / multiprocessors <= 2.2 or inputs % (split * 64):
                continue
            for depth, stages in ((128, 3), (128, 4), (128, 6), (256, 3), (256, 4), (64, 6)):
                if span % depth == 0 and span > depth and stages <= span // depth + 1:
                    yield MatmulTile("matmul", 64, columns, depth, split, 4, stages)
            if span in (128, 256, 512, 1024):
                for warps in (4, 8):
                    yield MatmulTile("matmul", 64, columns, span, split, warps, 1)
        return
    yield MatmulTile("cublas")
    shapes = [(128, 128, 64, 8, 4), (128, 128, 64, 4, 3), (128, 256, 64, 8, 4)]
    if size <= 3:
        shapes += [(64, 64, 128, 4, 4), (64, 128, 64, 4, 4), (64, 128, 128, 4, 4)]
        shapes += [(128, 64, 64, 4, 6), (64, 256, 64, 4, 4)]
    if size == 1:
        shapes += [(64, 32, 128, 4, 4), (64, 64, 128, 4, 3), (256, 64, 64, 8, 5)]
    for (rows, columns, depth, warps, stages), split in itertools.product(shapes, splits[:4]):
        if split == 1 or (size <= 2 and inputs // split >= 512):
            yield MatmulTile("matmul", rows, columns, depth, split, warps, stages)
    if epilogue != "rope":
        shapes = [(128, 256, 64, 8, 3), (128, 256, 64, 8, 4), (128, 128, 64, 4, 5)]
        shapes += [(128, 128, 64, 8, 5), (256, 128, 64, 8, 4), (64, 256, 64, 4, 5)]
        shapes += [(64, 128, 128, 4, 4), (64, 64, 128, 4, 6)] if size <= 2 else []
        for rows, columns, depth, warps, stages in shapes:
            yield MatmulTile("streamed", rows, columns, depth, 1, warps, stages)


def attention_candidates(keys, size):
    """Yield the tiles worth trying for one attention. `size` is its size class."""
    shapes = [(16, 64, 4, 1), (16, 128, 4, 1), (32, 64, 4, 1), (32, 64, 4, 2), (64, 64, 4, 1)]
    shapes += [(64, 64, 4, 2), (64, 64, 4, 3), (64, 32, 4, 3), (64, 128, 4, 1), (64, 128, 4, 2)]
    shapes += [(64, 64, 8, 1), (32, 64, 8, 1), (128, 64, 8, 2), (128, 128, 8, 2), (128, 32, 8, 3)]
    for queries, block, warps, stages in shapes:
        if size == 0 and queries == 128:
            continue
        spans = {0: (64, 128), 1: (128, 192, 0)}.get(size, (0,)) if keys == "both" else (0,)
        for span in spans:
            if span == 0 or span >= block:
                yield AttentionTile(queries, block, span, warps, stages)


def candidates(key, tile, gpu):
    """Return the tiles to try for one operation, each with the present tile's overlap."""
    if isinstance(tile, RowTile):
        tiles = [RowTile(warps) for warps in (1, 2, 4, 8, 16)]
    elif isinstance(tile, AttentionTile):
        tiles = list(attention_candidates(key[1], key[-1]))
    else:
        tiles = [
            other
            for other in matmul_candidates(*key, gpu.multiprocessors)
            if (other.rows + other.columns) * other.depth * 2 * other.stages <= SHARED_MEMORY
        ]
    return [other._replace(overlap=tile.overlap) for other in tiles]


def other_overlaps(key, tile, gpu):
    """Return the present tile with each way of overlapping the kernel before it."""
    is_triton = getattr(tile, "kernel", None) != "cublas"
    return [tile._replace(overlap=name) for name in ("none", "early", "late") if is_triton]


def portable(argument):
    """Return a stand-in for a kernel's argument that holds no data, for another process."""
    if isinstance(argument, TensorDescriptor):
        return TensorDescriptor.from_tensor(portable(argument.base), argument.block_shape)
    if isinstance(argument, torch.Tensor):
        return torch.empty(argument.shape, dtype=argument.dtype, device="meta")
    return argument


def compile_elsewhere(launch):
    """Compile a launch in a pool process, which fills Triton's cache on disk."""
    module, name = launch.kernel
    try:
        offline_triton.compile_launch(launch._replace(kernel=getattr(sys.modules[module], name)))
    except Exception as error:
        print(f"{name} does not compile: {error!s:.200}", file=sys.stderr)


class Search:
    """A greedy search that improves the tile of one operation at a time."""

    def __init__(self, gpu, compilers, sizes):
        self.gpu = gpu
        self.table = dict(hopper.TILES) if gpu.capability == 90 else {}
        self._compilers = compilers
        self._sizes = sizes
        self._compiled = set()
        self._settled = set()

    def tune(self, name, policy, run):
        """Tune every operation that `run` uses and that no earlier workload has settled."""
        keys = [key for key in self._tiles(policy, run) if key not in self._settled]
        keys = [key for key in keys if key[-1] in self._sizes]
        passes = [candidates, other_overlaps] * (2 if any(key[-1] == 0 for key in keys) else 1)
        for propose in passes if keys else ():
            tiles = self._tiles(policy, run)
            options = {key: propose(key, tiles[key], self.gpu) for key in keys if key in tiles}
            self._compile(policy, run, options)
            for key, others in options.items():
                self._improve(name, policy, run, key, others)
            keys += [key for key in self._tiles(policy, run) if key not in tiles]
        self._settled.update(keys)

    def _tiles(self, policy, run):
        """Return the tile of each operation that `run` uses, without launching any kernel."""
        tiles = Recorded(self.gpu, self.table)
        policy.network.ops = FusedOps(tiles, launcher=lambda _: None)
        run()
        return tiles.used

    def _compile(self, policy, run, options):
        """Compile the kernels of all candidate tiles in parallel."""
        fresh = []

        def keep(launch):
            signature = launch.signature()
            if signature not in self._compiled:
                self._compiled.add(signature)
                arguments = tuple(map(portable, launch.arguments))
                kernel = launch.kernel.fn.__module__, launch.kernel.fn.__name__
                fresh.append(launch._replace(kernel=kernel, arguments=arguments))

        for turn in itertools.zip_longest(*options.values()):
            changes = {key: tile for key, tile in zip(options, turn, strict=True) if tile}
            policy.network.ops = FusedOps(Tiles(self.gpu, self.table | changes), launcher=keep)
            run()
        self._compilers.map(compile_elsewhere, fresh, chunksize=1)

    def _improve(self, name, policy, run, key, others):
        """Time the other tiles of one operation, and keep the fastest if it is a real gain."""
        torch.cuda.empty_cache()
        pool = GraphPool(policy.device)

        def capture(changes):
            policy.network.ops = FusedOps(Tiles(self.gpu, self.table | changes))
            return pool.capture(run)[0]

        present = capture({})
        ratios = {}
        for tile in others:
            try:
                ratios[tile] = time_ratio(capture({key: tile}), present)
            except Exception as error:
                print(f"{key} {tuple(tile)}: {error!s:.80}", file=sys.stderr)
        ranked = sorted(ratios, key=ratios.get)
        if ranked and ratios[ranked[0]] < 1 - MIN_GAIN:
            self.table[key] = tuple(ranked[0])
        best = "; ".join(f"{ratios[tile]:.3f} {tuple(tile)}" for tile in ranked[:4])
        print(f"{name} {key} {milliseconds(present):.3f} ms: {best}", file=sys.stderr, flush=True)


def milliseconds(replay, repeats=3):
    """Return the GPU time of one replay."""
    start = torch.cuda.Event(enable_timing=True)
    end = torch.cuda.Event(enable_timing=True)
    replay()
    start.record()
    for _ in range(repeats):
        replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def time_ratio(replay, reference):
    """Return the median time of `replay` over that of `reference`.

    The two take turns, since a busy GPU's clock follows its power. Long graphs need many turns.
    """
    first = milliseconds(reference, 1)
    repeats = max(int(2 / first), 1)
    turns = 3 if first < 3 else 15
    ratios = []
    while len(ratios) < turns and (len(ratios) < turns // 3 or np.median(ratios) < 1.02):
        ratios.append(milliseconds(replay, repeats) / milliseconds(reference, repeats))
    return float(np.median(ratios))


def recorded_prefix(policy, obs):
    """Return the context, and a function that runs the network's part of the prefix again."""
    network = policy.network
    images = policy.preprocess(obs)
    pixels = policy.processor.pixels(images)
    text_and_state = policy.processor.text_and_state(obs, images)

    def run_prefix():
        return network.encode_prefix(network.embed_images(pixels), *text_and_state)

    return policy.encode(obs), run_prefix


def workloads(policy):
    """Yield a name and a function for the solver step and the prefix at each batch size."""
    generator = np.random.default_rng(0)
    for part, batches in BATCHES.items():
        for batch in batches:
            frames = generator.integers(256, size=(batch, 256, 256, 3), dtype=np.uint8)
            images = dict.fromkeys(policy.spec.cameras, frames)
            obs = vlatune.Observation(
                generator.normal(0, 0.3, (batch, 8)), images, [LONG_PROMPT] * batch
            )
            policy.network.ops = PlainOps()
            context, prefix = recorded_prefix(policy, obs)
            if part == "prefix":
                yield f"prefix of {batch}", prefix
                continue
            x = torch.randn(batch, *policy.spec.noise_shape, device=policy.device)
            yield f"step of {batch}", lambda c=context, x=x: policy.velocity_at(c, x, 0.5)


@torch.inference_mode()
def main():
    """Tune each model's workloads, and print the table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", default="pi05,groot")
    parser.add_argument("--sizes", default="0,1,2,3,4")
    parser.add_argument("--json", type=Path, help="kept up to date during the search")
    arguments = parser.parse_args()
    os.environ["VLATUNE_COMPILE"] = "off"
    gpu = Gpu.of(torch.device("cuda"))
    spawn = multiprocessing.get_context("spawn")
    with spawn.Pool(None, offline_triton.pretend_to_have, [gpu.capability]) as compilers:
        search = Search(gpu, compilers, set(map(int, arguments.sizes.split(","))))
        for kind in arguments.models.split(","):
            policy = vlatune.load(arguments.folder / kind, "cuda")
            for module in list(policy.network.modules()):
                if isinstance(module, torch.nn.ModuleList):
                    del module[LAYERS:]
            for name, run in workloads(policy):
                started = time.monotonic()
                search.tune(f"{kind}, {name}:", policy, run)
                print(f"That took {time.monotonic() - started:.0f} s.", file=sys.stderr)
                if arguments.json:
                    arguments.json.write_text(json.dumps(list(search.table.items())))
    for key, tile in sorted(search.table.items()):
        print(f"    {key}: {tile},".replace("'", '"'))


if __name__ == "__main__":
    main()

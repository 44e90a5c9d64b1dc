"""A network's function, compiled as one graph and replayed as a CUDA graph for each shape."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from vlatune.networks.trees import flatten, unflatten

COMPILER: Any = "inductor"
MOST_COMPILATIONS = 64  # torch's own limit of 8 counts every policy in the process
MOST_SHAPES = 48  # each holds its inputs and outputs


class Replayed:
    """Positional arguments are batch first, and keyword ones hold for all rows.

    torch compiles the first shapes as they are, and makes a length symbolic once it has seen it
    change. After that a new shape costs a capture, and no compilation.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = torch.compile(function, fullgraph=True, backend=COMPILER)
        self._captures = OrderedDict[Hashable, Capture]()
        self._lock, self._pool = threading.Lock(), None

    @torch.inference_mode()
    def __call__(self, *rows: Any, **shared: Any) -> Any:
        leaves, tree = flatten((rows, shared))
        count, batched = len(leaves[0]), len(flatten(rows)[0])
        padded = 1 << (count - 1).bit_length()
        shapes = [(padded, *leaf.shape[1:]) for leaf in leaves[:batched]]
        key = (*shapes, *(leaf.shape for leaf in leaves[batched:]))

        def run(inputs: Sequence[Tensor]) -> Any:
            own_rows, own_shared = unflatten(inputs, tree)
            return self._function(*own_rows, **own_shared)

        with self._lock:
            if key not in self._captures:
                if leaves[0].is_cuda:
                    self._pool = self._pool or torch.cuda.graph_pool_handle()
                inputs = [leaf[torch.arange(padded) % count] for leaf in leaves[:batched]]
                inputs += [leaf.clone() for leaf in leaves[batched:]]
                with torch.compiler.config.patch(recompile_limit=MOST_COMPILATIONS):
                    self._captures[key] = Capture(run, [x.contiguous() for x in inputs], self._pool)
                if len(self._captures) > MOST_SHAPES:
                    self._captures.popitem(last=False)
            self._captures.move_to_end(key)
            outputs, nesting = flatten(self._captures[key].replay(leaves))
            # Copies, since every capture's outputs lie in the one pool.
            return unflatten([output[:count].clone() for output in outputs], nesting)


class Capture:
    """`run` on inputs that stay where they are. Rows past a call's own keep earlier values."""

    def __init__(self, run: Callable[[list[Tensor]], Any], inputs: list[Tensor], pool: Any) -> None:
        self._run, self._inputs, self._graph = run, inputs, None
        self._sources: Sequence[Tensor | None] = [None] * len(inputs)
        if not inputs[0].is_cuda:
            run(inputs)
            return
        with torch.cuda.device(inputs[0].device):
            side = torch.cuda.Stream()
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):  # compiling and tuning must be over before the capture
                run(inputs)
            torch.cuda.current_stream().wait_stream(side)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, pool, side, capture_error_mode="thread_local"):
                self._outputs = run(inputs)

    def replay(self, leaves: Sequence[Tensor]) -> Any:
        for place, leaf, last in zip(self._inputs, leaves, self._sources, strict=True):
            if leaf is not last:  # a prefix is the same tensor at every solver step
                place[: len(leaf)].copy_(leaf)
        self._sources = leaves
        if self._graph is None:
            return self._run(self._inputs)
        self._graph.replay()
        return self._outputs

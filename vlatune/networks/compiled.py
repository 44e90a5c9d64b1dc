"""A network's function, compiled as one graph and replayed as a CUDA graph for each shape."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from vlatune.errors import RunError, describe
from vlatune.networks.trees import flatten, unflatten

COMPILER: Any = "inductor"
SWITCH = "VLATUNE_COMPILE"
WAY_OUT = f"{SWITCH}=off runs it eagerly."
MOST_COMPILATIONS = 64  # torch's own limit of 8 counts every policy in the process
MOST_SHAPES = 48  # each holds its inputs and outputs
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}  # as a share of an output's norm


class Replayed:
    """Positional arguments are batch first, and keyword ones hold for all rows.

    torch compiles the first shapes as they are, and makes a length symbolic once it has seen it
    change. After that a new shape costs a capture, which is checked against the eager function.
    """

    def __init__(self, function: Callable[..., Any], dtype: torch.dtype, arena: "Arena") -> None:
        self._eager, self._tolerance, self._arena = function, TOLERANCES[dtype], arena
        self._compiled = torch.compile(function, fullgraph=True, backend=COMPILER)
        self._captures = OrderedDict[Hashable, Capture]()

    @torch.inference_mode()
    def __call__(self, *rows: Any, **shared: Any) -> Any:
        leaves, tree = flatten((rows, shared))
        count, batched = len(leaves[0]), len(flatten(rows)[0])
        padded = 1 << (count - 1).bit_length()
        shapes = [(padded, *leaf.shape[1:]) for leaf in leaves[:batched]]
        key = (*shapes, *(leaf.shape for leaf in leaves[batched:]))
        with self._arena.lock:
            if key not in self._captures:
                inputs = [leaf[torch.arange(padded) % count] for leaf in leaves[:batched]]
                inputs += [leaf.clone() for leaf in leaves[batched:]]
                self._captures[key] = self._capture([x.contiguous() for x in inputs], tree)
                if len(self._captures) > MOST_SHAPES:
                    self._captures.popitem(last=False)
            self._captures.move_to_end(key)
            outputs, nesting = flatten(self._captures[key].replay(leaves))
            return unflatten([output[:count].clone() for output in outputs], nesting)

    def _capture(self, inputs: list[Tensor], tree: Any) -> "Capture":
        rows, shared = unflatten(inputs, tree)
        expected = flatten(self._eager(*rows, **shared))[0]
        try:
            with torch.compiler.config.patch(recompile_limit=MOST_COMPILATIONS):  # type: ignore[attr-defined]
                capture = Capture(lambda: self._compiled(*rows, **shared), inputs, self._arena)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise RunError(f"Compiling failed with {describe(error):.500}. {WAY_OUT}") from error
        for want, got in zip(expected, flatten(capture.replay(inputs))[0], strict=True):
            gap, size = (got.float() - want.float()).norm(), want.float().norm()
            if size.isfinite() and not gap <= self._tolerance * size:
                raise RunError(
                    f"The compiled network disagrees with the eager one by {gap / size:.1%}. "
                    + WAY_OUT
                )
        return capture


class Arena:
    """The memory that a network's captures share. So one runs at a time, and outputs are copied."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock = device, threading.Lock()
        if device.type == "cuda":  # a pool is reused only within one stream
            self.pool, self.stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)


class Capture:
    """`run` reads `inputs`, which stay where they are. Rows past a call's own keep old values."""

    def __init__(self, run: Callable[[], Any], inputs: list[Tensor], arena: Arena) -> None:
        self._run, self._inputs, self._graph = run, inputs, None
        self._sources: Sequence[Tensor] = inputs
        if arena.device.type != "cuda":
            run()
            return
        with torch.cuda.device(arena.device):
            arena.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(arena.stream):  # compiling and tuning must come before a capture
                run()
            torch.cuda.current_stream().wait_stream(arena.stream)
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, arena.pool, arena.stream, "thread_local"):
                self._outputs = run()

    def replay(self, leaves: Sequence[Tensor]) -> Any:
        for place, leaf, last in zip(self._inputs, leaves, self._sources, strict=True):
            if leaf is not last:  # a prefix is the same tensor at every solver step
                place[: len(leaf)].copy_(leaf)
        self._sources = leaves
        if self._graph is None:
            return self._run()
        self._graph.replay()
        return self._outputs

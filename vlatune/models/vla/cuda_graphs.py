"""Replays a network's function as CUDA graphs, so that Python launches none of its kernels."""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlatune.models.pytrees import flatten, unflatten


class GraphPool:
    """The memory that a network's graphs share. So one runs at a time, and outputs are copied."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._handle = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # a pool is reused only within one stream

    @contextlib.contextmanager
    def turn(self) -> Iterator[None]:
        """Within this, no other thread runs the network, and kernels go to its card."""
        with self._lock, torch.cuda.device(self._device):
            yield

    def capture(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Return a function that repeats `run`'s kernels, and the outputs that they write.

        `torch.cuda.graph` is not used, since it collects garbage and empties torch's cache first.
        """
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            run()  # cuBLAS and cuDNN set up for a new shape or thread, which a capture forbids
            with _no_garbage_collection():
                graph.capture_begin(self._handle, capture_error_mode="thread_local")
                try:
                    outputs = run()
                finally:
                    graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph.replay, outputs


@contextlib.contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Collecting another policy's graphs would invalidate a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Buffer:
    """Memory at a fixed address for one input or output. The graphs of all its shapes share it."""

    def __init__(self, like: Tensor) -> None:
        self.memory = like.new_empty(1 << (like.numel() - 1).bit_length())
        self._source: Callable[[], Tensor | None] = lambda: None

    def fill(self, source: Tensor) -> None:
        if self._source() is not source:  # the KV cache is the same tensor at every solver step
            self.view(source).copy_(source)
            self._source = weakref.ref(source)

    def view(self, like: Tensor) -> Tensor:
        return self.memory[: like.numel()].view(like.shape)


class CapturedGraph(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Buffer]
    outputs: list[Tensor]
    nesting: Any  # of the outputs


class CudaGraphRunner:
    """`function`, with a graph for each shape of its arguments. A new shape is captured once.

    Calls that `is_small` rejects run directly. Their kernels take longer than Python needs to
    launch them, and a graph would only hold memory. New shapes also run directly once there are
    `max_graphs`. None is ever dropped, since that can free a workspace that the others use.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        pool: GraphPool,
        is_small: Callable[..., bool],
        max_graphs: int,
    ) -> None:
        self._function = function
        self._pool = pool
        self._is_small = is_small
        self._max_graphs = max_graphs
        self._graphs = dict[Hashable, CapturedGraph]()
        self._buffers: dict[Hashable, Buffer] = {}

    @torch.inference_mode()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._pool.turn():
            leaves, nesting = flatten((args, kwargs))
            shapes = tuple(leaf.shape for leaf in leaves)
            if shapes not in self._graphs:
                if not self._is_small(*args) or len(self._graphs) >= self._max_graphs:
                    return self._function(*args, **kwargs)
                self._graphs[shapes] = self._capture(leaves, nesting)
            graph = self._graphs[shapes]
            for buffer, leaf in zip(graph.inputs, leaves, strict=True):
                buffer.fill(leaf)
            graph.replay()
            return unflatten([output.clone() for output in graph.outputs], graph.nesting)

    def _capture(self, leaves: list[Tensor], nesting: Any) -> CapturedGraph:
        inputs = [self._buffer(("input", place), leaf) for place, leaf in enumerate(leaves)]
        views = []
        for buffer, leaf in zip(inputs, leaves, strict=True):
            buffer.fill(leaf)
            views.append(buffer.view(leaf))
        args, kwargs = unflatten(views, nesting)

        def run() -> Any:
            outputs, output_nesting = flatten(self._function(*args, **kwargs))
            kept = [
                self._buffer(("output", place), output).view(output).copy_(output)
                for place, output in enumerate(outputs)
            ]
            return unflatten(kept, output_nesting)

        replay, outputs = self._pool.capture(run)
        return CapturedGraph(replay, inputs, *flatten(outputs))

    def _buffer(self, name: Hashable, like: Tensor) -> Buffer:
        """If the buffer must grow, the graphs that were captured earlier keep the old one."""
        if name not in self._buffers or self._buffers[name].memory.numel() < like.numel():
            self._buffers[name] = Buffer(like)
        return self._buffers[name]

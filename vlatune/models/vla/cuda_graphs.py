"""Runs a network's functions as CUDA graphs, to avoid the cost of launching kernels from Python.

A CUDA graph records a function's kernel launches once ("capture") and then repeats them all with
one call ("replay"). A graph always reads and writes the same addresses, so inputs are copied into
fixed buffers, and each combination of input shapes needs its own graph.
"""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlatune.models.pytrees import flatten, unflatten
from vlatune.ops.tiles import next_power_of_two


class GraphPool:
    """The GPU memory that all of a network's graphs share.

    Because they share it, only one graph may run at a time, and its outputs must be copied out.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._lock = threading.Lock()
        self._handle = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)  # pool memory is reused only within one stream

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        """Lock the network against other threads, and make its GPU the current CUDA device."""
        with self._lock, torch.cuda.device(self._device):
            yield

    def capture(self, run: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Capture `run` as a graph. Return a function that replays it, and the outputs it writes.

        This avoids `torch.cuda.graph`, which first collects garbage and empties torch's cache.
        """
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            # Warm up: cuBLAS and cuDNN initialize for each new shape or thread, and they may not
            # do so during a capture.
            run()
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
    """Pause the garbage collector, since freeing another policy's graphs would break a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class StaticBuffer:
    """Memory at a fixed address for one input or output, shared by the graphs of all its shapes."""

    def __init__(self, like: Tensor) -> None:
        self.memory = like.new_empty(next_power_of_two(like.numel()))
        self._last_source: Callable[[], Tensor | None] = lambda: None

    def fill(self, source: Tensor) -> None:
        """Copy `source` into the buffer, unless that same tensor was the last one copied.

        This saves copying the KV cache, which is the same tensor at every solver step.
        """
        if self._last_source() is not source:
            self.view(source).copy_(source)
            self._last_source = weakref.ref(source)

    def view(self, like: Tensor) -> Tensor:
        """Return the start of the buffer as a tensor with the shape of `like`."""
        return self.memory[: like.numel()].view(like.shape)


class CapturedGraph(NamedTuple):
    """A CUDA graph, with the buffers that it reads and the tensors that it writes."""

    replay: Callable[[], None]
    inputs: list[StaticBuffer]
    outputs: list[Tensor]
    output_structure: Any  # how to `unflatten` the outputs into the function's result


class CudaGraphRunner:
    """Wraps `function`, capturing a graph for each new shape of its arguments and replaying it.

    A call runs without a graph if `is_small(*args)` is false. Its kernels then take longer than
    Python needs to launch them, so a graph would only hold memory.

    Graphs are told apart by shapes alone. So every argument must hold only tensors, and each
    tensor must have the same dtype in every call.

    New shapes also run without a graph once there are `max_graphs`. No graph is ever evicted,
    because that can free a workspace that the other graphs use.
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
        self._graphs: dict[Hashable, CapturedGraph] = {}
        self._buffers: dict[Hashable, StaticBuffer] = {}

    @torch.inference_mode()
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._pool.exclusive():
            leaves, structure = flatten((args, kwargs))
            shapes = tuple(leaf.shape for leaf in leaves)
            if shapes not in self._graphs:
                if not self._is_small(*args) or len(self._graphs) >= self._max_graphs:
                    return self._function(*args, **kwargs)
                self._graphs[shapes] = self._capture(leaves, structure)
            graph = self._graphs[shapes]
            for buffer, leaf in zip(graph.inputs, leaves, strict=True):
                buffer.fill(leaf)
            graph.replay()
            return unflatten([output.clone() for output in graph.outputs], graph.output_structure)

    def _capture(self, leaves: list[Tensor], structure: Any) -> CapturedGraph:
        """Capture the function on static copies of its flattened arguments, `leaves`."""
        input_buffers = []
        static_inputs = []
        for index, leaf in enumerate(leaves):
            buffer = self._buffer_for(("input", index), leaf)
            buffer.fill(leaf)
            input_buffers.append(buffer)
            static_inputs.append(buffer.view(leaf))
        args, kwargs = unflatten(static_inputs, structure)

        def run() -> Any:
            outputs, output_structure = flatten(self._function(*args, **kwargs))
            static_outputs = []
            for index, output in enumerate(outputs):
                buffer = self._buffer_for(("output", index), output)
                static_outputs.append(buffer.view(output).copy_(output))
            return unflatten(static_outputs, output_structure)

        replay, result = self._pool.capture(run)
        outputs, output_structure = flatten(result)
        return CapturedGraph(
            replay=replay, inputs=input_buffers, outputs=outputs, output_structure=output_structure
        )

    def _buffer_for(self, name: Hashable, like: Tensor) -> StaticBuffer:
        """Return the named buffer, replacing it with a larger one if `like` does not fit.

        Graphs that were captured earlier keep using the old buffer.
        """
        if name not in self._buffers or self._buffers[name].memory.numel() < like.numel():
            self._buffers[name] = StaticBuffer(like)
        return self._buffers[name]

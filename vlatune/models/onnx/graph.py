"""Write one function of a network as an ONNX graph, and run such a graph on torch tensors."""

import importlib.util
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.utils.dlpack import from_dlpack

from vlatune.arrays import Array
from vlatune.backends.base import Backend
from vlatune.backends.examples import random_inputs
from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.pytrees import flatten, named_leaves, unflatten
from vlatune.observation import Observation
from vlatune.plugins import missing_extra_error

PREFIX_GRAPH = "prefix.onnx"
VELOCITY_GRAPH = "velocity.onnx"
TIME_GRAPH = "timing.onnx"
ARGUMENTS_KEY = "arguments"  # in a graph's metadata: all input names in order, unused ones too
CUDA_PROVIDER = "CUDAExecutionProvider"
CPU_PROVIDER = "CPUExecutionProvider"
TRACED_SIZES = ((2, 3), (3, 2), (2, 2))  # (B, K); an axis traced at length 1 would be fixed there

log = logging.getLogger("vlatune")


def require_runtime() -> None:
    """Raise InputError unless onnxruntime or onnxruntime-gpu is installed."""
    if importlib.util.find_spec("onnxruntime") is None:
        raise missing_extra_error("ONNX needs onnxruntime", "onnx")


def default_device() -> torch.device:
    """Return the GPU if both torch and ONNX Runtime can use it, and otherwise the CPU."""
    import onnxruntime

    has_cuda = torch.cuda.is_available() and CUDA_PROVIDER in onnxruntime.get_available_providers()
    return torch.device("cuda" if has_cuda else "cpu")


def tracing_inputs(policy: Backend) -> Iterator[tuple[Observation, Array]]:
    """Yield observations and noise that differ in batch size, K, prompt length and frame size."""
    return random_inputs(policy.spec, policy.example_prompts(), TRACED_SIZES)


def write_graph(
    network: nn.Module,
    function: Callable[..., Any],
    example_calls: Sequence[Mapping[str, Any]],
    path: Path,
) -> None:
    """Trace `function`, which uses the weights of `network`, and save it as an ONNX graph.

    Each example call holds the arguments in order, under the names that the graph's inputs get. An
    axis whose length differs among the calls is dynamic.
    """
    log.info("Writing %s", path.name)
    tensors, nesting = flatten(example_calls[0])

    class FlatFunction(nn.Module):
        """`function` with flat lists of tensors for its inputs and outputs, as ONNX needs."""

        def __init__(self) -> None:
            super().__init__()
            self.network = network

        def forward(self, inputs: list[Tensor]) -> list[Tensor]:
            """Rebuild the nested arguments, and flatten the result."""
            arguments = unflatten(inputs, nesting)
            outputs, _nesting = flatten(function(*arguments.values()))
            return outputs

    names = list(named_leaves(example_calls[0]))
    inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program: Any = torch.onnx.export(
            FlatFunction().eval(),
            (inputs,),
            dynamic_shapes=(_dynamic_axes(example_calls),),
            input_names=names,
            verbose=False,
        )
    graph = program.model.graph
    for graph_input in list(graph.inputs):
        if not graph_input.uses() and not graph_input.is_graph_output():
            graph.inputs.remove(graph_input)
    for node in graph.all_nodes():
        node.metadata_props.clear()  # they hold file paths of the exporting machine
    program.model.metadata_props[ARGUMENTS_KEY] = json.dumps(names)
    program.save(path, external_data=True)


def _dynamic_axes(example_calls: Sequence[Mapping[str, Any]]) -> list[dict[int, Any]]:
    """Return, for each input tensor, the axes whose length differs among the calls."""
    tensors_by_call = [named_leaves(call).values() for call in example_calls]
    dynamic_axes = []
    for examples in zip(*tensors_by_call, strict=True):
        lengths_by_axis = zip(*(tensor.shape for tensor in examples), strict=True)
        axes = [axis for axis, lengths in enumerate(lengths_by_axis) if len(set(lengths)) > 1]
        dynamic_axes.append(dict.fromkeys(axes, Dim.DYNAMIC))
    return dynamic_axes


def open_graph(
    folder: CheckpointFolder, name: str, device: torch.device, threads: int = 0
) -> "OnnxGraph":
    """Open one graph of an export. With `threads` at 0, ONNX Runtime chooses their number."""
    folder.file(f"{name}.data")  # the weights: this fetches them, and adds them to the hash
    return OnnxGraph(folder.file(name), device, threads)


class OnnxGraph:
    """A graph that is called like the function it was traced from. Tensors stay on `device`."""

    def __init__(self, path: Path, device: torch.device, threads: int = 0) -> None:
        import onnxruntime

        self._device_type = device.type
        self._device_index = device.index or 0
        provider = CUDA_PROVIDER if device.type == "cuda" else CPU_PROVIDER
        is_available = provider in onnxruntime.get_available_providers()
        if device.type not in ("cpu", "cuda") or not is_available:
            raise InputError(
                f"This ONNX Runtime cannot run on {device.type}. Choose --device cpu or, for CUDA, "
                "replace onnxruntime with onnxruntime-gpu."
            )
        provider_options = {}
        if provider == CUDA_PROVIDER:
            provider_options = {"device_id": self._device_index, "use_tf32": 0}
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 3  # errors only
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        try:
            session = onnxruntime.InferenceSession(path, options, [(provider, provider_options)])
            metadata = session.get_modelmeta().custom_metadata_map
            self._argument_names = json.loads(metadata[ARGUMENTS_KEY])
        except Exception as error:  # ONNX Runtime's errors have no common base class
            raise InputError(f"Cannot load {path}: {error!s:.300}. Export it again.") from None
        if session.get_providers()[0] != provider:  # it falls back with only a warning
            raise InputError(
                "ONNX Runtime could not start CUDA, and would run on the CPU. Check that its CUDA "
                "and cuDNN libraries are installed, or choose --device cpu."
            )
        session.disable_fallback()
        self._session = session
        self._used_inputs = {node.name for node in session.get_inputs()}
        self._output_types = {node.name: node.type for node in session.get_outputs()}

    def __call__(self, *arguments: Any) -> Any:
        """Run the graph, binding inputs by position. Several outputs come back as a flat tuple."""
        tensors, _nesting = flatten(arguments)
        # This dict keeps any contiguous copies alive while ONNX Runtime reads their memory.
        inputs = {
            name: tensor.contiguous()
            for name, tensor in zip(self._argument_names, tensors, strict=True)
            if name in self._used_inputs
        }
        binding = self._session.io_binding()
        for name, x in inputs.items():
            dtype = str(x.dtype).removeprefix("torch.")
            device_index = x.device.index or 0
            binding.bind_input(
                name, x.device.type, device_index, dtype, tuple(x.shape), x.data_ptr()
            )
        for name in self._output_types:
            binding.bind_output(name, self._device_type, self._device_index)
        if self._device_type == "cuda":  # ONNX Runtime uses a stream of its own
            torch.cuda.synchronize(self._device_index)
        self._session.run_with_iobinding(binding)

        outputs = []
        for value, type_name in zip(
            binding.get_outputs(), self._output_types.values(), strict=True
        ):
            output = from_dlpack(value)
            outputs.append(output.view(torch.bool) if "bool" in type_name else output)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

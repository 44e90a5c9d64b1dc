"""A network's function as an ONNX graph: writing it, and running it on torch's own tensors."""

import inspect
import json
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim
from torch.utils.dlpack import from_dlpack

from vlatune.errors import InputError
from vlatune.models.pytrees import flatten, named_leaves, unflatten

ARGUMENTS = "arguments"  # in a graph's metadata: all names in order, the unused ones too
CUDA = "CUDAExecutionProvider"


def write_graph(method: Callable[..., Any], calls: Sequence[Mapping[str, Any]], path: Path) -> None:
    """`method` is a module's. An axis whose length differs among `calls` stays free."""
    (leaves, tree), others = flatten(calls[0]), [flatten(call)[0] for call in calls]

    class Flat(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.network = method.__self__  # type: ignore[attr-defined]

        def forward(self, inputs: list[Tensor]) -> list[Tensor]:
            return flatten(method(**unflatten(inputs, tree)))[0]

    free = [
        {
            axis: Dim.DYNAMIC
            for axis in range(same[0].ndim)
            if len({x.shape[axis] for x in same}) > 1
        }
        for same in zip(*others, strict=True)
    ]
    names = list(named_leaves(calls[0]))
    inputs = [leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves]
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        program: Any = torch.onnx.export(
            Flat().eval(), (inputs,), dynamic_shapes=(free,), input_names=names, verbose=False
        )
    graph = program.model.graph
    for unused in [one for one in graph.inputs if not one.uses() and not one.is_graph_output()]:
        graph.inputs.remove(unused)
    for node in graph.all_nodes():
        node.metadata_props.clear()  # they hold this machine's paths
    program.model.metadata_props[ARGUMENTS] = json.dumps(names)
    program.save(path, external_data=True)


def arguments_of(method: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
    return dict(inspect.signature(method).bind(*args, **kwargs).arguments)


class OnnxGraph:
    """Called as the function was. Tensors never leave `device`; several come back as a tuple."""

    def __init__(self, path: Path, device: torch.device, threads: int = 0) -> None:
        import onnxruntime

        settings = onnxruntime.SessionOptions()
        settings.intra_op_num_threads, settings.log_severity_level = threads, 3
        settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
        self._place = device.type, device.index or 0
        wanted = CUDA if device.type == "cuda" else "CPUExecutionProvider"
        if (
            device.type not in ("cpu", "cuda")
            or wanted not in onnxruntime.get_available_providers()
        ):
            raise InputError(
                f"This ONNX Runtime cannot run on {device.type}. Choose --device cpu or, for CUDA, "
                "replace onnxruntime with onnxruntime-gpu."
            )
        options = {"device_id": self._place[1], "use_tf32": 0} if wanted == CUDA else {}
        try:
            self._session = onnxruntime.InferenceSession(path, settings, [(wanted, options)])
            self._names = json.loads(self._session.get_modelmeta().custom_metadata_map[ARGUMENTS])
        except Exception as error:  # its errors have no common base
            raise InputError(f"Cannot load {path}: {error!s:.300}. Export it again.") from None
        if self._session.get_providers()[0] != wanted:  # it falls back with only a warning
            raise InputError(
                "ONNX Runtime could not start CUDA, and would run on the CPU. Check that its CUDA "
                "and cuDNN libraries are installed, or choose --device cpu."
            )
        self._session.disable_fallback()
        self._used = {one.name for one in self._session.get_inputs()}
        self._outputs = {one.name: one.type for one in self._session.get_outputs()}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        binding, leaves = self._session.io_binding(), flatten((args, kwargs))[0]
        named = zip(self._names, leaves, strict=True)
        inputs = {name: leaf.contiguous() for name, leaf in named if name in self._used}
        for name, x in inputs.items():
            place, dtype = (x.device.type, x.device.index or 0), str(x.dtype).removeprefix("torch.")
            binding.bind_input(name, *place, dtype, tuple(x.shape), x.data_ptr())
        for name in self._outputs:
            binding.bind_output(name, *self._place)
        if self._place[0] == "cuda":  # it runs on a stream of its own
            torch.cuda.synchronize(self._place[1])
        self._session.run_with_iobinding(binding)
        outputs = tuple(
            from_dlpack(value).view(torch.bool) if "bool" in kind else from_dlpack(value)
            for value, kind in zip(binding.get_outputs(), self._outputs.values(), strict=True)
        )
        return outputs if len(outputs) > 1 else outputs[0]

"""A folder from `vlatune export`, run by ONNX Runtime. docs/speed.md describes the format."""

import dataclasses
import importlib.util
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vlatune.backends.staged import Staged
from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import open_tensors
from vlatune.models.groot.processor import GrootBackend
from vlatune.models.onnx.graph import CUDA, OnnxGraph
from vlatune.models.pi.processor import PiBackend
from vlatune.models.pretrained import require_extra
from vlatune.models.small.backend import TrainedPolicy
from vlatune.models.vla.parts import NetworkSizes
from vlatune.models.vla.recipe import PiProcessorConfig
from vlatune.models.vla.serialize import from_plain
from vlatune.plugins import missing_extra_error

FORMAT = 1
MANIFEST, PATCHES = "export.json", "patches.safetensors"
GRAPHS = {"encode": "prefix.onnx", "velocity": "velocity.onnx", "timing": "timing.onnx"}


def require_runtime() -> None:
    if importlib.util.find_spec("onnxruntime") is None:  # either of two packages provides it
        raise missing_extra_error("ONNX needs onnxruntime", "onnx")


def load_exported(
    folder: CheckpointFolder, device: torch.device | None, dtype: torch.dtype | None
) -> Staged:
    manifest = folder.versioned(MANIFEST, FORMAT)
    if dtype not in (None, torch.float32):
        raise InputError("An export runs in fp32. Leave out --dtype.")
    require_runtime()
    import onnxruntime

    has_cuda = torch.cuda.is_available() and CUDA in onnxruntime.get_available_providers()
    policy: Staged
    if "recipe" in manifest:
        require_extra()
        recipe, sizes = (from_plain(manifest[key], folder) for key in ("recipe", "sizes"))
        device = device or torch.device("cuda" if has_cuda else "cpu")
        kind: Any = PiBackend if isinstance(recipe, PiProcessorConfig) else GrootBackend
        policy = kind(recipe, lambda: OnnxNetwork(folder, sizes, device), [folder])
    else:
        policy = OnnxSmall(folder, device, None)
    stated = ModelCard.parse({"checkpoint": "."} | manifest["spec"], folder.path / MANIFEST)
    policy.spec = dataclasses.replace(policy.spec, **stated.spec_fields())
    policy.origins = dict.fromkeys("HsN", MANIFEST)
    return policy


def _graph(
    folder: CheckpointFolder, name: str, device: torch.device, threads: int = 0
) -> OnnxGraph:
    folder.file(f"{GRAPHS[name]}.data")
    return OnnxGraph(folder.file(GRAPHS[name]), device, threads)


class OnnxNetwork:
    """Stands where a `PiNetwork` or a `GrootNetwork` does."""

    dtype = torch.float32
    engine = "onnx"

    def __init__(self, folder: CheckpointFolder, sizes: NetworkSizes, device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.encode, self.velocity, self.timing = (_graph(folder, name, device) for name in GRAPHS)
        if sizes.patch:
            self.patch_table = open_tensors(folder.file(PATCHES)).get_tensor("table").to(device)

    def see(self, pixels: Tensor) -> Tensor:
        """The vision tower is a part of the prefix's graph."""
        return pixels

    def describe(self) -> str:
        return "in ONNX graphs"


class OnnxSmall(TrainedPolicy):
    """Its safetensors file holds the statistics alone."""

    def checkpoint_hash(self) -> str:
        return self._folder.digest().hex()

    def _adopt(self, tensors: Mapping[str, Tensor]) -> None:
        network, device = self.network, torch.device(self.device)
        super()._adopt(dict(network.named_parameters()) | dict(tensors))
        for weight in network.parameters():
            weight.data.fill_(torch.nan)  # nothing may use them
        network.encode, network.velocity = (
            _graph(self._folder, name, device, threads=1) for name in ("encode", "velocity")
        )

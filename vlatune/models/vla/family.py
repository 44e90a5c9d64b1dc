"""`VlaFamily`: loading, LoRA merging and ONNX export, written once for every VLA.

A VLA is a vision-language-action model, and a family is one kind of VLA, such as SmolVLA. A card is
the user's TOML file of what a checkpoint's own files do not say. A processor turns observations
into the network's inputs, and its outputs into actions.
"""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from packaging.version import Version
from torch import Tensor

from vlatune.backends.base import Backend
from vlatune.backends.placement import vla_dtype
from vlatune.models.checkpoints import lora
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import Weights
from vlatune.models.family import ModelFamily, default_device
from vlatune.models.onnx import graph
from vlatune.models.transforms.text import load_tokenizer
from vlatune.models.vla.acceleration import accelerate, eager_network
from vlatune.models.vla.backend import VlaBackend
from vlatune.models.vla.gripper import with_card_gripper, without_gripper_conversion
from vlatune.models.vla.network import EagerNetwork, OnnxNetwork
from vlatune.models.vla.parts import LayerLoader
from vlatune.models.vla.processor import Processor
from vlatune.models.vla.processor_config import ProcessorConfig
from vlatune.models.vla.serialize import TAG_KEY, Serializer
from vlatune.ops.plain import PlainOps
from vlatune.plugins import installed_version, missing_extra_error

MIN_TRANSFORMERS = Version("5.4")
# The keys in export.json of the processor's config and of the network's sizes.
CONFIG_KEY = "recipe"
SIZES_KEY = "sizes"


def require_transformers() -> None:
    """Require a recent transformers. Any will do, as only tokenizers and configs come from it."""
    version = installed_version("transformers")
    if not version[0].isdigit() or Version(version) < MIN_TRANSFORMERS:
        raise missing_extra_error(
            f"VLAs need transformers {MIN_TRANSFORMERS} or later (found: {version})", "vla"
        )


class VlaFamily(ModelFamily):
    """A family whose policies are `VlaBackend`s.

    A subclass sets `processor_class`, and defines `recognizes`, `read_config` and `build_network`.
    """

    processor_class: ClassVar[type[Processor]]

    @abstractmethod
    def read_config(self, folder: CheckpointFolder, card: ModelCard) -> ProcessorConfig:
        """Read the processing from the checkpoint's small files, or raise InputError."""

    @abstractmethod
    def build_network(self, loader: LayerLoader, config: Any) -> EagerNetwork:
        """Build the network from the checkpoint's tensors. `config` is from `read_config`."""

    def open_weights(self, folder: CheckpointFolder) -> Weights:
        """Open the checkpoint's tensors, which by default are in safetensors files."""
        return Weights(folder.name, Weights.files_in(folder))

    def load_tokenizer(self, config: ProcessorConfig) -> Any:
        """Load the tokenizer. This runs before the slow load of the weights, so it fails early."""
        return load_tokenizer(config.tokenizer_folder)

    def build_processor(self, config: Any, tokenizer: Any, network: Any) -> Processor:
        """Build the processor for an eager network."""
        return self.processor_class(config, tokenizer, network.sizes, network.device)

    def build_exported_processor(
        self,
        config: Any,
        tokenizer: Any,
        sizes: Any,
        device: torch.device,
        folder: CheckpointFolder,
    ) -> Processor:
        """Build the processor of an export, whose `folder` holds what `save_files` wrote."""
        return self.processor_class(config, tokenizer, sizes, device)

    def load(
        self,
        folder: CheckpointFolder,
        card: ModelCard,
        device: torch.device | None,
        dtype: torch.dtype | None,
    ) -> VlaBackend:
        """Load a whole checkpoint."""
        return self._load([folder], folder, lambda: self.open_weights(folder), card, device, dtype)

    def load_lora(
        self,
        adapter: CheckpointFolder,
        base: CheckpointFolder,
        card: ModelCard,
        device: torch.device | None,
        dtype: torch.dtype | None,
    ) -> VlaBackend:
        """Load the base's weights with the adapter merged in, and the adapter's config if any."""
        config_folder = adapter if adapter.has("config.json") else base

        def open_weights() -> Weights:
            return lora.MergedWeights(base, adapter)

        return self._load([adapter, base], config_folder, open_weights, card, device, dtype)

    def _load(
        self,
        sources: Sequence[CheckpointFolder],
        config_folder: CheckpointFolder,
        open_weights: Callable[[], Weights],
        card: ModelCard,
        device: torch.device | None,
        dtype: torch.dtype | None,
    ) -> VlaBackend:
        """Assemble a policy. The weights are opened last, since that may download gigabytes."""
        device = device or default_device()
        dtype = vla_dtype(device, dtype)
        require_transformers()
        config = self.read_config(config_folder, without_gripper_conversion(card))
        config = with_card_gripper(config, card)
        tokenizer = self.load_tokenizer(config)
        network = self.build_network(
            LayerLoader.at_precision(open_weights(), device, dtype), config
        )
        policy = VlaBackend(self.build_processor(config, tokenizer, network), network, sources)
        accelerate(policy)
        return policy

    # ONNX export

    def can_export(self, policy: Backend) -> bool:
        """Return whether `policy` is a VLA of this family."""
        return isinstance(policy, VlaBackend) and type(policy.processor) is self.processor_class

    def write_export(self, policy: VlaBackend, folder: Path) -> dict[str, Any]:
        """Write the three graphs and the tokenizer, and return the config and sizes as JSON."""
        _write_graphs(policy, folder)
        processor = policy.processor
        processor.save_files(folder)
        serializer = Serializer(processor.STORED_CLASSES)
        return {
            CONFIG_KEY: serializer.to_plain(processor.config),
            SIZES_KEY: serializer.to_plain(processor.sizes),
        }

    def recognizes_export(self, manifest: Mapping[str, Any]) -> bool:
        """Return whether the export's config has one of this family's tags."""
        tags = [stored.tag for stored in self.processor_class.STORED_CLASSES]
        return CONFIG_KEY in manifest and manifest[CONFIG_KEY].get(TAG_KEY) in tags

    def load_export(
        self, folder: CheckpointFolder, manifest: Mapping[str, Any], device: torch.device | None
    ) -> VlaBackend:
        """Compose the family's processor with an ONNX network."""
        require_transformers()
        serializer = Serializer(self.processor_class.STORED_CLASSES)
        config = serializer.from_plain(manifest[CONFIG_KEY], folder)
        sizes = serializer.from_plain(manifest[SIZES_KEY], folder)
        device = device or graph.default_device()
        tokenizer = self.load_tokenizer(config)
        network = OnnxNetwork(folder, device)
        processor = self.build_exported_processor(config, tokenizer, sizes, device, folder)
        return VlaBackend(processor, network, [folder])


@torch.no_grad()
def _write_graphs(policy: VlaBackend, folder: Path) -> None:
    """Trace the network on example inputs. The names given to them are the graphs' input names."""
    processor = policy.processor
    network = eager_network(policy)
    network.ops = PlainOps()  # only these can be traced

    def whole_prefix(pixels: Tensor, *text_and_state: Any) -> Any:
        return network.encode_prefix(network.embed_images(pixels), *text_and_state)

    time = processor.time_input(0.5)
    time_embedding = network.embed_time(time)
    prefix_calls = []
    velocity_calls = []
    for obs, noise in graph.tracing_inputs(policy):
        images = processor.images(obs)
        inputs = (processor.pixels(images), *processor.text_and_state(obs, images))
        prefix_calls.append(dict(zip(processor.PREFIX_INPUT_NAMES, inputs, strict=True)))
        prefix = whole_prefix(*inputs)
        x = torch.from_numpy(noise)
        velocity_calls.append({"context": prefix, "x": x, "timing": time_embedding})

    graph.write_graph(network, whole_prefix, prefix_calls, folder / graph.PREFIX_GRAPH)
    graph.write_graph(network, network.velocity, velocity_calls, folder / graph.VELOCITY_GRAPH)
    graph.write_graph(network, network.embed_time, [{"clock": time}], folder / graph.TIME_GRAPH)

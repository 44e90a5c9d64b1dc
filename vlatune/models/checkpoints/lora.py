"""Merges a LoRA adapter that peft saved into its base model's weights, one tensor at a time."""

import re
from typing import Any

from torch import Tensor

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import MATCH_NOTHING, Weights

CONFIG = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# If a config enables any of these, the adapted weight is not simply base + scale · B · A.
UNSUPPORTED_OPTIONS = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
)
# The values of `init_lora_weights` that leave the base model's weights unchanged.
SUPPORTED_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


def read_config(adapter: CheckpointFolder) -> dict[str, Any]:
    """Read an adapter's config, and refuse anything but plain LoRA."""
    config = adapter.json(CONFIG)
    unsupported = [key for key in UNSUPPORTED_OPTIONS if config.get(key)]
    if config.get("peft_type") != "LORA":
        unsupported.append("peft_type")
    if config.get("init_lora_weights", True) not in SUPPORTED_INITIALIZATIONS:
        unsupported.append("init_lora_weights")
    if unsupported:
        key = unsupported[0]
        raise InputError(
            f"{adapter.name} is not a plain LoRA adapter: {key} is {config.get(key)!r}. "
            "Merge it with peft's merge_and_unload, and save that."
        )
    return config


class MergedWeights(Weights):
    """A base model's weights, with a LoRA adapter merged into each tensor as it is read."""

    def __init__(self, base: CheckpointFolder, adapter: CheckpointFolder) -> None:
        super().__init__(base.name, Weights.files_in(base))
        self._config = read_config(adapter)
        self._adapter = Weights(adapter.name, [adapter.file(WEIGHTS_FILE)])

    def read(self, name: str, *shape: int) -> Tensor:
        """Return the tensor after the adapter's changes. A matrix that LoRA adapts is float32."""
        adapter = self._adapter
        tensor = super().read(name, *shape)
        module, _, parameter = name.rpartition(".")
        # An adapter may also hold whole tensors that were retrained. These replace the base's.
        for retrained_name in (name, f"{module}.base_layer.{parameter}"):
            if retrained_name in adapter:
                tensor = adapter.read(retrained_name, *shape)

        a_name = f"{module}.lora_A.weight"
        b_name = f"{module}.lora_B.weight"
        is_matrix = parameter == "weight" and len(shape) == 2
        is_adapted = a_name in adapter or b_name in adapter
        if not (is_matrix and is_adapted):
            return tensor
        outputs, inputs = shape
        rank = adapter.shape(a_name)[0]
        lora_b = adapter.read(b_name, outputs, rank).float()
        lora_a = adapter.read(a_name, rank, inputs).float()
        return tensor.float().addmm_(lora_b, lora_a, alpha=self._scale(module, rank))

    def check_all_read(self, unused: str = MATCH_NOTHING) -> int:
        """Check the unread tensors of both the base and the adapter, and return their number."""
        return super().check_all_read(unused) + self._adapter.check_all_read(unused)

    def _scale(self, module: str, rank: int) -> float:
        """Return the factor of B · A: alpha / rank, or alpha / √rank for rank-stabilized LoRA."""
        divisor = rank**0.5 if self._config.get("use_rslora") else rank
        return self._alpha(module) / divisor

    def _alpha(self, module: str) -> float:
        """Return the module's alpha: its first match in `alpha_pattern`, or else `lora_alpha`."""
        default_alpha = self._config["lora_alpha"]
        # `Weights` strips lerobot's wrapper prefixes, but peft's patterns may include them.
        full_names = (module, f"model.{module}", f"_groot_model.{module}")
        alpha_by_pattern = self._config.get("alpha_pattern") or {}
        for pattern, alpha in alpha_by_pattern.items():
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in full_names):
                return alpha
        return default_alpha

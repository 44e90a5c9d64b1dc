"""A LoRA adapter, as peft saves it, merged into its base tensor by tensor."""

import re
from typing import Any

from torch import Tensor

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import Weights

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
# With any of these, the adapted weight is not base + scale · B · A.
VARIANTS = ("use_dora", "use_qalora", "lora_bias", "layer_replication", "alora_invocation_tokens")
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base too


def read_config(adapter: CheckpointFolder) -> dict[str, Any]:
    config = adapter.json(CONFIG)
    unsupported = [key for key in VARIANTS if config.get(key)]
    unsupported += ["peft_type"] * (config.get("peft_type") != "LORA")
    unsupported += ["init_lora_weights"] * (
        config.get("init_lora_weights", True) not in PLAIN_STARTS
    )
    if unsupported:
        raise InputError(
            f"{adapter.name} is not a plain LoRA adapter: {unsupported[0]} is "
            f"{config.get(unsupported[0])!r}. Merge it with peft's merge_and_unload, and save that."
        )
    return config


class MergedWeights(Weights):
    def __init__(self, base: CheckpointFolder, adapter: CheckpointFolder) -> None:
        super().__init__(base.name, Weights.files_in(base))
        self._config = read_config(adapter)
        self._adapter = Weights(adapter.name, [adapter.file(TENSORS)])

    def read(self, name: str, *shape: int) -> Tensor:
        tensor, adapter = super().read(name, *shape), self._adapter
        module, _, part = name.rpartition(".")
        for retrained in (name, f"{module}.base_layer.{part}"):
            if retrained in adapter:
                tensor = adapter.read(retrained, *shape)
        down, up = f"{module}.lora_A.weight", f"{module}.lora_B.weight"
        if part != "weight" or len(shape) != 2 or not (down in adapter or up in adapter):
            return tensor
        rank = adapter.shape(down)[0]
        change = (
            adapter.read(up, shape[0], rank).float(),
            adapter.read(down, rank, shape[1]).float(),
        )
        return tensor.float().addmm_(*change, alpha=self._scale(module, rank))

    def finish(self, unused: str = "(?!)") -> int:
        return super().finish(unused) + self._adapter.finish(unused)

    def _scale(self, module: str, rank: int) -> float:
        names = (module, f"model.{module}", f"_groot_model.{module}")
        alphas = (
            alpha
            for pattern, alpha in (self._config.get("alpha_pattern") or {}).items()
            if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names)
        )
        alpha = next(alphas, self._config["lora_alpha"])
        return alpha / (rank**0.5 if self._config.get("use_rslora") else rank)

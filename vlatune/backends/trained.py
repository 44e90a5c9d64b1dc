"""The checkpoints that `vlatune train` writes. docs/training.md describes the format."""

import hashlib
import json
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from torch import Tensor

from vlatune.backends.flow import FlowBackend
from vlatune.checkpoints.folder import Folder
from vlatune.config import Settings
from vlatune.errors import InputError
from vlatune.networks.mlp import FlowMlp, MlpShape
from vlatune.spec import Observation, PolicySpec

FORMAT = 1
MANIFEST, WEIGHTS = "policy.json", "model.safetensors"


class Manifest(Settings):
    format: int = FORMAT
    family: Literal["flow"]
    network: MlpShape
    s: int
    N: int
    env: str | None = None
    action_meaning: str | None = None
    rate_hz: float | None = None
    training: dict[str, Any] = {}  # how it was made; never read back  # noqa: RUF012


def save(folder: Path, manifest: Manifest, network: FlowMlp) -> None:
    """The manifest goes last, so a folder that has one is whole."""
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(network.state_dict()))
    (folder / MANIFEST).write_text(manifest.model_dump_json(indent=2) + "\n", encoding="utf-8")


class TrainedPolicy(FlowBackend):
    def __init__(
        self, folder: Folder, device: torch.device | None, dtype: torch.dtype | None
    ) -> None:
        manifest = _read_manifest(folder)
        shape = manifest.network
        self.spec = PolicySpec(
            **shape.model_dump(include={"horizon", "action_dim", "state_dim"}),
            **manifest.model_dump(exclude={"format", "family", "network", "training"}),
        )
        self.origins = dict.fromkeys("HsN", MANIFEST)
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's generator
            self.network = FlowMlp(shape).eval()
        try:
            weights = folder.file(WEIGHTS).read_bytes()
            self.network.load_state_dict(safetensors.torch.load(weights))
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            cause = " ".join(str(error).split())
            raise InputError(
                f"Cannot load {folder.path / WEIGHTS}: {cause:.300} Restore the file."
            ) from None
        # Defaults stay out of the hash, so that a later release with more fields gets the same.
        stated = json.dumps(shape.model_dump(exclude_defaults=True), sort_keys=True)
        self._hash = hashlib.sha256(stated.encode() + weights).hexdigest()
        self.device, self.dtype = device or "cpu", dtype or torch.float32
        self.network.to(self.device).set_precision(self.dtype)

    def checkpoint_hash(self) -> str:
        return self._hash

    def checkpoint_facts(self) -> dict[str, str]:
        count = sum(weight.numel() for weight in self.network.parameters())
        return {
            "kind": "a flow policy from vlatune train",
            "tensors": f"all present: {count:,} parameters",
            "statistics": "mean and std, stored with the weights",
        }

    def encode(self, obs: Observation) -> tuple[Tensor, Tensor]:
        state = torch.from_numpy(obs.state).to(self.device)
        return state, self.network.encode(state)

    def velocity(self, context: tuple[Tensor, Tensor], x: Tensor, t: Tensor) -> Tensor:
        return self.network.velocity(context[1], x, t)

    def decode(self, context: tuple[Tensor, Tensor], x: Tensor) -> Tensor:
        return self.network.denormalise(context[0], x)


def _read_manifest(folder: Folder) -> Manifest:
    path, values = folder.file(MANIFEST), folder.json(MANIFEST)
    if values.get("format") != FORMAT:
        raise InputError(
            f"{path} has format {values.get('format')}, and this vlatune reads format {FORMAT}. "
            "Upgrade vlatune."
        )
    return Manifest.parse(values, path)

"""The checkpoints that `vlatune train` writes. docs/training.md describes the format."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from vlatune.actions import ActionKeys
from vlatune.backends.base import ModelInput, require_finite
from vlatune.backends.staged import Staged
from vlatune.config import one_of
from vlatune.errors import InputError, unknown_name_error
from vlatune.flow.guidance import GuidanceFn
from vlatune.flow.solvers import SolverConfig
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.small.heads import FAMILIES
from vlatune.models.small.heads.base import ActionHead, Context, build_head
from vlatune.models.small.image_encoder import SIDE
from vlatune.models.small.network import MlpShape, NetworkInputs
from vlatune.models.transforms.images import thumbnail
from vlatune.ops.float8 import FLOAT8
from vlatune.spec import Array, Observation, PolicySpec

FORMAT = 1
MANIFEST, WEIGHTS = "policy.json", "model.safetensors"


class Manifest(ActionKeys):
    format: int = FORMAT
    family: Annotated[str, one_of("family", FAMILIES)]
    network: MlpShape
    s: int
    N: int
    env: str | None = None
    training: dict[str, Any] = {}  # how it was made  # noqa: RUF012


def save(folder: Path, manifest: Manifest, tensors: Mapping[str, Tensor]) -> None:
    """The manifest goes last, so a folder that has one is whole."""
    (folder / WEIGHTS).write_bytes(safetensors.torch.save(dict(tensors)))
    (folder / MANIFEST).write_text(
        manifest.model_dump_json(indent=2, exclude_none=True) + "\n", encoding="utf-8"
    )


def normalize_prompt(prompt: str) -> str:
    return " ".join(prompt.casefold().split())


def network_inputs(
    shape: MlpShape, state: Array, frames: Mapping[str, Iterable[Array]], prompts: Sequence[str]
) -> NetworkInputs:
    """The one way from observations to the network's input, in training and afterwards."""
    views = np.empty((len(state), len(shape.cameras), SIDE, SIDE, 3), np.uint8)
    for camera, name in enumerate(shape.cameras):
        for row, frame in enumerate(frames[name]):
            views[row, camera] = thumbnail(frame, SIDE)
    ids = np.zeros(len(state), np.int64)
    if known := {prompt: number for number, prompt in enumerate(shape.prompts)}:
        for row, prompt in enumerate(prompts):
            if normalize_prompt(prompt) not in known:
                raise unknown_name_error(
                    "prompt", prompt, known, ". It was trained on no others; --prompt gives one"
                )
            ids[row] = known[normalize_prompt(prompt)]
    return NetworkInputs(*map(torch.from_numpy, (state, views, ids)))


class TrainedPolicy(Staged):
    def __init__(
        self, folder: CheckpointFolder, device: torch.device | None, dtype: torch.dtype | None
    ) -> None:
        if dtype == FLOAT8:
            raise InputError("fp8 is for pi0, pi0.5 and GR00T. Choose fp32 or bf16.")
        self._folder, self.device, self.dtype = folder, device or "cpu", dtype or torch.float32
        self.manifest = manifest = Manifest.parse(
            folder.versioned(MANIFEST, FORMAT), folder.path / MANIFEST
        )
        self.shape = shape = manifest.network
        with torch.random.fork_rng(devices=[]):  # loading must not move the caller's generator
            self.network = build_head(manifest.family, shape).eval()
        self.spec = PolicySpec(
            **shape.model_dump(include={"horizon", "action_dim", "state_dim", "cameras"}),
            **manifest.model_dump(include={"s", "N", "env"}),
            **manifest.stated_actions(),
            past_actions=self.network.PAST_ACTIONS,
            fixed=dict(self.network.FIXED),
        )
        self.origins = dict.fromkeys("HsN", MANIFEST)
        self.family, self.training = manifest.family, manifest.training
        self.is_streaming = type(self.network).stream is not ActionHead.stream
        try:
            weights = folder.file(WEIGHTS).read_bytes()
            self._adopt(safetensors.torch.load(weights))
        except (OSError, RuntimeError, safetensors.SafetensorError) as error:
            cause = " ".join(str(error).split())
            raise InputError(
                f"Cannot load {folder.path / WEIGHTS}: {cause:.300} Restore the file."
            ) from None
        # Defaults stay out of the hash, so that a later release with more fields gets the same.
        stated = json.dumps(shape.model_dump(exclude_defaults=True), sort_keys=True)
        self._hash = hashlib.sha256(stated.encode() + weights).hexdigest()
        self.network.to(self.device).set_precision(self.dtype)

    def checkpoint_hash(self) -> str:
        return self._hash

    def checkpoint_facts(self) -> dict[str, str]:
        count = sum(weight.numel() for weight in self.network.parameters())
        return {
            "kind": f"a policy from vlatune train, of the {self.family} family",
            "tensors": f"all present: {count:,} parameters",
            "statistics": "mean and std, stored with the weights",
        }

    def preprocess(self, obs: Observation) -> tuple[NetworkInputs, Tensor]:
        senses = NetworkInputs(*(part.to(self.device) for part in self._senses(obs)))
        past = senses.state.new_full(
            (len(obs), self.spec.past_actions, self.spec.action_dim), np.nan
        )
        if self.spec.past_actions and obs.past_actions is not None:
            past = self.network.frame.to_local(
                senses.state, past.copy_(torch.tensor(obs.past_actions))
            )
        return senses, past

    def prefix(self, inputs: tuple[NetworkInputs, Tensor]) -> Context:
        senses, past = inputs
        return Context(senses.state, self.network.encode(senses), past)

    def solve(
        self, context: Context, x: Tensor, solver_config: SolverConfig, guidance: GuidanceFn
    ) -> Tensor:
        return self.network.sample(context, x, solver_config, guidance)

    def decode(self, context: Context, x: Tensor) -> Tensor:
        return self.network.denormalise(context.state, x)

    def normalise(self, context: Context, actions: Tensor) -> Tensor:
        return self.network.normalise(context.state, actions)

    def evaluations(self, solver_config: SolverConfig) -> int:
        return self.network.evaluations(solver_config)

    @torch.inference_mode()
    def stream(
        self, obs: Observation, N: int | None = None, *, noise: Array | Tensor | None = None
    ) -> Iterator[Array]:
        if not self.is_streaming:
            yield from super().stream(obs, N, noise=noise)
            return
        solver_config, draws = self.prepare(obs, N, "euler", noise, None)
        context, x = self.encode(obs), torch.tensor(draws[:, 0], device=self.device)
        for index, action in enumerate(self.network.stream(context, x, solver_config) or ()):
            decoded = self.decode(context, action[:, None].expand_as(x))[:, index].cpu().numpy()
            require_finite(decoded, [solver_config] * len(obs))
            yield decoded

    def prompts_to_try(self) -> Sequence[str]:
        return self.shape.prompts or [""]

    def example(self, prompt: str = "", size: tuple[int, int] = (480, 640)) -> Observation:
        return super().example(prompt or self.prompts_to_try()[0], size)

    def model_input(self, obs: Observation) -> ModelInput:
        _, views, prompt = self._senses(obs)
        text = self.shape.prompts[int(prompt[0])] if self.shape.prompts else None
        return ModelInput(dict(zip(self.shape.cameras, views[0].numpy(), strict=True)), text)

    def _adopt(self, tensors: Mapping[str, Tensor]) -> None:
        self.network.load_state_dict(tensors)

    def _senses(self, obs: Observation) -> NetworkInputs:
        return network_inputs(self.shape, obs.state, obs.images, obs.prompt or [""] * len(obs))

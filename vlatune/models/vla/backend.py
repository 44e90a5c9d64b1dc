"""What the adapters of pi0, pi0.5 and GR00T share."""

import contextlib
import dataclasses
import functools
import hashlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vlatune.backends.base import ModelInput
from vlatune.backends.flow import FlowBackend
from vlatune.backends.placement import to_tensor
from vlatune.backends.staged import Staged
from vlatune.errors import InputError
from vlatune.flow.solvers import SolverConfig
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.transforms.text import MAX_CHARACTERS, load_tokenizer, require_length
from vlatune.models.vla.cuda_graphs import CudaGraphRunner
from vlatune.models.vla.recipe import ProcessorConfig
from vlatune.spec import Observation, PolicySpec

CACHED_TIMES = 256  # about 0.5 MB each
WARM_PROMPT_WORDS = range(0, 200, 4)  # in steps small enough to meet every bucket of tokens


Inputs = tuple[tuple[Tensor, ...], dict[str, Any]]  # for `encode`: by row, and shared


class VlaContext(NamedTuple):
    """One row an observation, however many samples are drawn of each."""

    state: Tensor  # raw, for relative actions
    prefix: Any


class VlaBackend(Staged, FlowBackend):
    device: torch.device

    def __init__(
        self,
        recipe: ProcessorConfig,
        build: Callable[[], Any],
        sources: Sequence[CheckpointFolder],
    ) -> None:
        self.recipe, self._sources = recipe, sources
        self.tokenizer = load_tokenizer(recipe.tokenizer)  # first: it fails far sooner
        self.network = build()  # a VlaNetwork, or its ONNX graphs
        self.device, self.dtype = self.network.device, self.network.dtype
        for step in (recipe.actions, *recipe.action_steps):
            step.to(self.device)
        self._timing = functools.lru_cache(CACHED_TIMES)(
            lambda t: self.network.timing(self.clock(t))
        )
        H, s, N = (recipe.knobs[knob][0] for knob in "HsN")
        self.origins = {knob: origin for knob, (_, origin) in recipe.knobs.items()}
        self.spec = PolicySpec(
            *(H, recipe.actions.size, s, N, recipe.cameras),
            state_dim=recipe.state.size,
            gripper=recipe.gripper,
            latent_shape=self.network.sizes[:2],
            large=True,
            groups=recipe.groups,
            reads_language=True,
        )

    @abstractmethod
    def views(self, obs: Observation) -> Tensor:
        """What the network sees, [B, cameras, 3, height, width] on a 0–255 scale."""

    @abstractmethod
    def texts(self, prompts: Sequence[str], state: Tensor) -> list[str]:
        """What the tokenizer gets. `state` is normalised, and on the host."""

    def pixels(self, views: Tensor) -> Tensor:
        """The views as the network takes them."""
        return views

    @abstractmethod
    def text_inputs(self, views: Tensor, prompts: Sequence[str], state: Tensor) -> Inputs:
        """What `encode` takes after the images. `state` is normalised, and on the host."""

    @abstractmethod
    def clock(self, t: float) -> Tensor:
        """The time as the network takes it."""

    def preprocess(self, obs: Observation) -> tuple[Observation, Tensor]:
        """Only the frames. The text is prepared later, while a GPU is busy with them."""
        self.check_observation(obs)
        for prompt in obs.prompt or ():
            require_length(prompt, len(prompt), MAX_CHARACTERS, "characters")
        return obs, self.views(obs)

    def prefix(self, inputs: tuple[Observation, Tensor]) -> VlaContext:
        obs, views = inputs
        seen = self.network.see(self.pixels(views))
        state = self.recipe.state.normalise(torch.from_numpy(obs.state))
        rows, shared = self.text_inputs(views, obs.prompt or [""] * len(obs), state)
        prefix = self.network.encode(seen, *rows, **shared)
        return VlaContext(to_tensor(obs.state, self.device), prefix)

    def resized_frames(self, obs: Observation) -> list[Tensor]:
        """The recipe's view [B, 3, height, width] of each camera."""
        frames = [obs.images[name] for name in self.spec.cameras]
        if len(obs) == 1 and len({frame.shape for frame in frames}) == 1:  # fewer launches
            return list(self.recipe.view(np.concatenate(frames), self.device).split(1))
        return [self.recipe.view(one, self.device) for one in frames]

    def select_context(self, context: Any, rows: list[int], K: int) -> Any:
        if isinstance(context, VlaContext) and len(rows) == len(context.state):
            return context
        return super().select_context(context, rows, 1)

    def velocity_at(self, context: VlaContext, x: Tensor, t: float) -> Tensor:
        by_sample = x.unflatten(0, (len(context.state), -1))
        timing = self._timing(float(np.float32(t)))  # t is float32 upstream, and it shows at 1e-4
        return self.network.velocity(context.prefix, by_sample, timing=timing).flatten(0, 1)

    @torch.no_grad()
    def velocity(self, context: VlaContext, x: Tensor, t: Tensor) -> Tensor:
        dx = torch.empty_like(x)
        for time in t.unique().tolist():
            dx[t == time] = self.velocity_at(context, x, time)[t == time]
        return dx

    def decode(self, context: VlaContext, x: Tensor) -> Tensor:
        chunk = self.recipe.actions.unnormalize(super().decode(context, x))
        state = context.state.repeat_interleave(len(x) // len(context.state), dim=0)
        for step in self.recipe.action_steps:
            chunk = step(chunk, state)
        return chunk

    def normalise(self, context: VlaContext, actions: Tensor) -> Tensor:
        for step in reversed(self.recipe.action_steps):
            actions = step.undo(actions, context.state)  # type: ignore[operator]
        return self.recipe.actions.normalise(actions)

    def engine_name(self) -> str:
        return self.network.engine

    def warm_up(self, obs: Observation, samples: int) -> None:
        """Capture the CUDA graphs of every prompt length, for such a batch and such frames."""
        if not isinstance(self.network.encode, CudaGraphRunner):
            return
        # pi0.5 spells out its state, so its length moves with the arm. This state is the shortest.
        state = self.recipe.state.unnormalize(torch.full(obs.state.shape, -1 + 1e-3)).numpy()
        noise = np.zeros((len(obs), samples, *self.spec.noise_shape), np.float32)
        with contextlib.suppress(InputError):  # the prompt has passed the model's limit
            for words in WARM_PROMPT_WORDS:
                longer = dataclasses.replace(obs, state=state, prompt=["the " * words] * len(obs))
                self.draw_chunks(longer, [SolverConfig(1, "euler")] * len(obs), noise)

    def checkpoint_hash(self) -> str:
        """Of the files that were read, and of what a card changed in their meaning."""
        recipe = self.recipe
        meaning = [recipe.layout, recipe.state, recipe.actions, *recipe.action_steps]
        meaning += self.texts(["an_example"], torch.zeros(1, recipe.state.size))
        digest = hashlib.sha256("\n".join(map(str, meaning)).encode())
        for source in self._sources:
            digest.update(source.digest())
        return digest.hexdigest()

    def checkpoint_facts(self) -> dict[str, str]:
        recipe = self.recipe
        return {
            "kind": f"{recipe.family} ({recipe.layout})",
            "tensors": self.network.describe(),
            "engine": self.engine_name(),
            "statistics": f"state: {recipe.state}; actions: {recipe.actions}",
            "decoding": " ".join(map(str, recipe.action_steps))
            or "Units are restored and nothing is added: actions are as its data set has them.",
            "tokenizer": recipe.tokenizer.name,
        }

    def model_input(self, obs: Observation) -> ModelInput:
        views = (
            self.views(obs)[0].float().round().to("cpu", torch.uint8).permute(0, 2, 3, 1).numpy()
        )
        state = self.recipe.state.normalise(torch.from_numpy(obs.state))
        text = self.texts(obs.prompt or [""] * len(obs), state)[0]
        return ModelInput(dict(zip(self.spec.cameras, views, strict=True)), text)

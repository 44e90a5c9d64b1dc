"""The backends for lerobot policies that give a finished chunk, and the base that all share.

A chunk is H actions of size A, of which the first s are executed. B is the batch size, K the number
of chunks sampled per observation, and N the number of solver steps. A card is the user's TOML file
about a model.
"""

import contextlib
import dataclasses
import hashlib
import json
import threading
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlatune.arrays import Array
from vlatune.backends.base import Backend, Chunks, ModelInput
from vlatune.backends.examples import example_observation
from vlatune.control.fingerprint import CORRECTIONS
from vlatune.errors import InputError
from vlatune.flow.guidance import RtcTarget
from vlatune.flow.solvers import SolverConfig
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.lerobot_policy import internals
from vlatune.models.lerobot_policy.building import LerobotParts, lerobot_errors
from vlatune.models.lerobot_policy.inputs import InputLayout
from vlatune.models.lerobot_policy.traits import LEROBOT_VERSION, History, Traits
from vlatune.models.transforms.actions import ConvertGripper
from vlatune.models.transforms.text import MAX_CHARACTERS, require_length
from vlatune.models.vla.gripper import read_gripper_conversion, statistics_from_ends
from vlatune.models.vla.lerobot import ABSOLUTE, ACTION, NORMALIZE, UNNORMALIZE, indices_matching
from vlatune.observation import Observation
from vlatune.spec import PolicySpec

# The knobs that a policy with its own sampling loop lacks, each with the reason to show the user.
OWN_SAMPLER_UNSUPPORTED_KNOBS = dict.fromkeys(
    ("N", "solver", "noise", "K", "rtc"), "it samples in a loop of its own, inside lerobot"
)
DEFAULT_TRIAL_SIZE = (256, 256)
RUN_TASK = "run the policy on this observation"  # for `lerobot_errors`

_global_generator_lock = threading.Lock()


class LerobotBackend(Backend):
    """What every policy on lerobot's classes has: its processors, its spec and its identity.

    lerobot's policies and processors keep state between calls. So calls take turns, and each one
    starts by resetting them.
    """

    device: torch.device

    def __init__(
        self, parts: LerobotParts, traits: Traits, layout: InputLayout, device: torch.device
    ) -> None:
        self._parts = parts
        self._policy = parts.policy
        self._traits = traits
        self._layout = layout
        self._lock = threading.RLock()
        self._gripper_conversion: ConvertGripper | None = None
        self.device = device
        # The dtype of most of the weights, since some policies keep their small layers in fp32.
        self.dtype = max(self._policy.parameters(), key=torch.numel).dtype
        # A batch changes the rounding, and gains little on a CPU, so there each row runs alone.
        self.batches_rows = device.type != "cpu"
        self._require_statistics()
        self._default_s = self._read_default_s()
        if traits.cuts_chunk:
            self._policy.config.n_action_steps = self._whole_chunk_length()
        with lerobot_errors("run this policy on a test pattern"), torch.inference_mode():
            self.spec = self._measure_spec(self._trial_observation())
        self.origins = dict.fromkeys(("H", "s", "N"), "lerobot's policy")

    def _measure_spec(self, trial: Observation) -> PolicySpec:
        """Run the policy on one observation, and return the spec of what it gives."""
        raise NotImplementedError

    def apply_card_gripper(self, card: ModelCard) -> None:
        """Apply any `convert_gripper` in the card, and state the statistics that then hold."""
        spec = self.spec
        self._gripper_conversion = read_gripper_conversion(card, spec.gripper, spec.action_dim)
        self.spec = dataclasses.replace(spec, action_statistics=self._action_statistics())

    def _action_statistics(self) -> dict[str, tuple[float | None, ...]]:
        """Return the spec's `action_statistics`, or none if decoding does more than unnormalize."""
        mode = "IDENTITY"
        for step in self._parts.postprocessor.steps:
            name = internals.step_name(step)
            if name == UNNORMALIZE and ACTION in step.features:
                mode = step.norm_map.get(step.features[ACTION].type, "IDENTITY")
            elif name != "device_processor" and (name != ABSOLUTE or step.enabled):
                return {}
        if mode == "IDENTITY" or internals.converts_for_aloha(self._policy):
            return {}
        ones = torch.ones(1, self.spec.horizon, self.spec.action_dim, device=self.device)
        with torch.inference_mode():
            first, second = self._postprocess(torch.cat([-ones, ones]))[:, 0]
        return statistics_from_ends(first, second, is_range=mode != "MEAN_STD")

    def check_observation(self, obs: Observation) -> None:
        """Raise InputError unless `obs` fits the spec, and its prompts are of a sane length."""
        super().check_observation(obs)
        for prompt in obs.prompt or ():
            require_length(prompt, len(prompt), MAX_CHARACTERS, "characters")

    # One call

    def _preprocess(self, obs: Observation) -> dict[str, Any]:
        """Reset lerobot's objects, give the policy any history, and return the present's batch."""
        self._policy.reset()
        self._parts.preprocessor.reset()
        self._parts.postprocessor.reset()
        has_queues = self._traits.history is History.QUEUES
        steps = self._layout.window(obs) if has_queues else [obs]
        batches = [self._parts.preprocessor(self._layout.batch(step, obs.prompt)) for step in steps]
        if has_queues:
            internals.fill_queues(self._policy, batches)
        return batches[-1]

    def _postprocess(self, chunk: Tensor) -> Tensor:
        """Convert a chunk for the batch last preprocessed into [B, H, A] in the robot's units."""
        actions = self._parts.postprocessor(chunk.float().clone()).float()
        if self._gripper_conversion:
            return self._gripper_conversion(actions, None)
        return actions

    def _whole_chunk(self, obs: Observation) -> tuple[Tensor, Tensor]:
        """Run lerobot from end to end. Return the chunk in the robot's and in the model's units."""
        output = self._policy.predict_action_chunk(self._preprocess(obs))
        chunk = output if isinstance(output, Tensor) else output[ACTION]
        actions = self._postprocess(chunk).cpu()
        return actions, chunk[:, :, : actions.shape[2]].float().cpu()

    def _row_groups(self, keys: Sequence[Any]) -> list[Array]:
        """Return the indices of the rows of each call. Only rows with equal keys share a call."""
        rows_by_key: dict[Any, list[int]] = {}
        for row, key in enumerate(keys):
            rows_by_key.setdefault(key if self.batches_rows else row, []).append(row)
        return [np.array(rows) for rows in rows_by_key.values()]

    def _empty_chunks(self, noise: Array) -> Chunks:
        """Return arrays to fill with one chunk for each draw in `noise` [B, K, ...]."""
        shape = (*noise.shape[:2], self.spec.horizon, self.spec.action_dim)
        return Chunks(np.empty(shape, np.float32), np.empty(shape, np.float32))

    # The spec

    def _spec_for(self, actions: Tensor, **fields: Any) -> PolicySpec:
        """Return the spec of a policy that gave `actions` [1, H, A], with the further `fields`."""
        _, horizon, action_dim = actions.shape
        layout = self._layout
        action_names = getattr(self._policy.config, "action_feature_names", None) or ()
        return PolicySpec(
            horizon=horizon,
            action_dim=action_dim,
            s=min(self._default_s, horizon),
            cameras=tuple(layout.camera_by_feature.values()),
            state_dim=sum(layout.size_by_feature.values()) or None,
            gripper=indices_matching(action_names[:action_dim], ["gripper"]),
            large=True,
            history=len(layout.lags),
            history_lags=layout.lags,
            # The policy reads no actions. Their NaNs show which steps lie before the episode.
            past_actions=max(layout.lags, default=0) if layout.remembered else 0,
            reads_language=self._traits.reads_language,
            **fields,
        )

    def _trial_observation(self) -> Observation:
        """Return a test pattern of the size that the policy was trained on."""
        layout = self._layout
        inputs = PolicySpec(
            horizon=1,
            action_dim=1,
            s=1,
            N=1,
            cameras=tuple(layout.camera_by_feature.values()),
            state_dim=sum(layout.size_by_feature.values()),
            reads_language=True,
        )
        features = self._policy.config.input_features
        sizes = [features[key].shape[1:] for key in layout.camera_by_feature]
        return example_observation(inputs, "", tuple(sizes[0]) if sizes else DEFAULT_TRIAL_SIZE)

    def _read_default_s(self) -> int:
        """Return how many actions of a chunk lerobot executes, or refuse a policy with state."""
        config = self._policy.config
        if self._traits.history is History.QUEUES or self._layout.remembered:
            return getattr(config, "n_action_steps", None) or config.action_chunk_size
        with lerobot_errors("predict this policy's chunks from the present observation alone"):
            declared = self._policy.chunk_inference_spec()
            if not declared.current_observation_only:
                raise ValueError("The policy keeps its own history of the episode")
        return declared.execution_steps

    def _whole_chunk_length(self) -> int:
        """Return H. A predicted window starts at the oldest observation, so in the past."""
        config = self._policy.config
        if self._traits.history is History.QUEUES:
            return config.horizon - len(self._layout.lags)
        return config.chunk_size

    def _require_statistics(self) -> None:
        """Refuse a feature without statistics, which lerobot would leave in the wrong units."""
        inputs = [*self._layout.size_by_feature, *self._layout.camera_by_feature]
        keys_by_step = {NORMALIZE: inputs, UNNORMALIZE: [ACTION]}
        for step in [*self._parts.preprocessor.steps, *self._parts.postprocessor.steps]:
            for key in keys_by_step.get(internals.step_name(step), ()):
                feature = step.features.get(key)
                if feature is None or key in step.stats:
                    continue
                listed_keys = step.normalize_observation_keys  # None means all of them
                is_listed = key == ACTION or listed_keys is None or key in listed_keys
                if is_listed and step.norm_map.get(feature.type, "IDENTITY") != "IDENTITY":
                    raise InputError(
                        f"The checkpoint lacks the statistics of {key}, so its units are unknown. "
                        "Use a fine-tuned checkpoint, saved with its data set's statistics."
                    )

    # Identity, and text for `vlatune check`

    def checkpoint_hash(self) -> str:
        """Return the SHA-256 of the files that were read, and of which image features are used."""
        features = json.dumps(["lerobot's classes", *self._layout.camera_by_feature])
        digest = hashlib.sha256(features.encode())
        if self._gripper_conversion:
            digest.update(str(self._gripper_conversion).encode())
        for source in self._parts.sources:
            digest.update(source.digest())
        return digest.hexdigest()

    def preprocessing_fingerprint(self) -> dict[str, Any]:
        """Return how this checkpoint is run differently from how vlatune 0.1.0 ran it."""
        corrections = {}
        if self._policy.config.type == "pi05" and self._layout.lags:
            corrections["memory"] = (
                "it now gives the policy the past observations that it was trained with, where it "
                "used to give only the present one"
            )
        return {CORRECTIONS: corrections}

    def checkpoint_facts(self) -> dict[str, str]:
        """Describe the checkpoint, by topic."""
        count = sum(weight.numel() for weight in self._policy.parameters())
        facts = {
            "kind": f"{self._policy.config.type}, on the classes of lerobot {LEROBOT_VERSION}",
            "tensors": f"all present: {count / 1e6:,.1f} M parameters",
            "preprocessor": ", ".join(map(internals.step_name, self._parts.preprocessor.steps)),
            "postprocessor": ", ".join(map(internals.step_name, self._parts.postprocessor.steps)),
        }
        if self._gripper_conversion:
            facts["decoding"] = str(self._gripper_conversion)
        if self._layout.lags:
            lags = ", ".join(map(str, self._layout.lags))
            facts["history"] = f"The policy also looks at the steps {lags} before the present"
        return facts

    def model_input(self, obs: Observation) -> ModelInput:
        """Return the first observation's images and text, as lerobot's preprocessor gets them."""
        images = {
            camera: self._layout.images(obs, feature)[0].permute(1, 2, 0).cpu().numpy()
            for feature, camera in self._layout.camera_by_feature.items()
        }
        text = obs.prompt[0] if obs.prompt and self.spec.reads_language else None
        return ModelInput(images, text)


class DeterministicLerobotBackend(LerobotBackend):
    """A policy such as ACT, which always gives the same chunk for an observation."""

    def _measure_spec(self, trial: Observation) -> PolicySpec:
        actions, _ = self._whole_chunk(trial)
        return self._spec_for(actions, N=1)

    def predict(self, obs: Observation) -> Array:
        """Return one chunk per observation, [B, H, A] in the robot's units."""
        actions = np.empty((len(obs), self.spec.horizon, self.spec.action_dim), np.float32)
        self.check_observation(obs)
        with self._lock, lerobot_errors(RUN_TASK):
            for rows in self._row_groups([None] * len(obs)):
                chunk, _ = self._whole_chunk(obs.take(rows))
                actions[rows] = chunk.numpy()
        return actions


class SeededLerobotBackend(LerobotBackend):
    """A policy that may sample in a loop of its own. vlatune's noise is only that loop's seed."""

    def _measure_spec(self, trial: Observation) -> PolicySpec:
        with self._seeded(0):
            actions, _ = self._whole_chunk(trial)
        return self._spec_for(actions, N=1, fixed=OWN_SAMPLER_UNSUPPORTED_KNOBS)

    @torch.inference_mode()
    def draw_chunks(
        self,
        obs: Observation,
        solver_configs: Sequence[SolverConfig],
        noise: Array,
        rtc_target: RtcTarget | None = None,
    ) -> Chunks:
        """Run the policy once for each chunk, so that no other row shares its random numbers."""
        chunks = self._empty_chunks(noise)
        self.check_observation(obs)
        with self._lock, lerobot_errors(RUN_TASK):
            for row, sample in np.ndindex(noise.shape[:2]):
                with self._seeded(zlib.crc32(noise[row, sample].tobytes())):
                    actions, normalized = self._whole_chunk(obs.take(np.array([row])))
                chunks.actions[row, sample] = actions[0].numpy()
                chunks.normalized[row, sample] = normalized[0].numpy()
        return chunks

    def evaluations(self, solver_config: SolverConfig) -> None:
        """Return None, since lerobot does not say how many passes its loop makes."""

    @contextlib.contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Seed torch's global generators, from which lerobot draws, and afterward restore them."""
        is_gpu = self.device.type != "cpu"
        devices = [self.device] if is_gpu else []
        forked = torch.random.fork_rng(devices, device_type=self.device.type if is_gpu else "cuda")
        with _global_generator_lock, forked:
            torch.default_generator.manual_seed(seed)
            if is_gpu:
                state = torch.Generator(self.device).manual_seed(seed).get_state()
                torch.get_device_module(self.device).set_rng_state(state, self.device)
            yield

"""Turns vlatune's observations into the batches that a lerobot preprocessor takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlatune.arrays import Array
from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.lerobot_policy.internals import step_name
from vlatune.models.lerobot_policy.traits import History, Traits
from vlatune.models.transforms.images import resize_bytes, to_device
from vlatune.models.vla.lerobot import (
    NORMALIZE,
    PREPROCESSOR_FILE,
    RENAME,
    STATE,
    Pipeline,
    ProcessorStep,
    image_features,
    read_cameras,
)
from vlatune.observation import Observation

ENV_STATE = "observation.environment_state"  # it follows the robot's own numbers in the state


class InputLayout:
    """Which camera and which part of the state goes into each of a policy's input features.

    Attributes:
        camera_by_feature: The observation's camera for each image feature that is in use.
        size_by_feature: The length of each state feature, in the order of vlatune's state.
        lags: How many control steps ago each earlier observation was made, oldest first.
        remembered: The features that the policy takes with a time axis, as pi0.5's memory does.
    """

    def __init__(
        self,
        config: Any,
        preprocessor: Any,
        traits: Traits,
        camera_by_feature: Mapping[str, str],
        device: torch.device,
    ) -> None:
        self._config = config
        self._traits = traits
        self._device = device
        steps = {step_name(step): step for step in preprocessor.steps}
        rename_map = steps[RENAME].rename_map if RENAME in steps else {}
        self._key_before_renaming = {new: old for old, new in rename_map.items()}
        statistics = steps[NORMALIZE].stats if NORMALIZE in steps else {}

        for key, feature in config.input_features.items():
            if key not in (STATE, ENV_STATE) and feature.type != "VISUAL":
                raise InputError(
                    f"The policy reads {key}, and vlatune gives only cameras, {STATE} and "
                    f"{ENV_STATE}. To run it, wrap it in a class of your own (file.py:Name)."
                )
        self.camera_by_feature = camera_by_feature
        self.size_by_feature = {
            key: self._state_size(key, statistics)
            for key in (STATE, ENV_STATE)
            if key in config.input_features
        }

        self.lags: tuple[int, ...] = ()
        self.remembered: list[str] = []
        if traits.history is History.QUEUES:
            self.lags = tuple(range(config.n_obs_steps - 1, 0, -1))
        elif traits.history is History.MEMORY:
            if config.use_visual_memory:
                self.remembered.extend(self.camera_by_feature)
            if config.use_proprioceptive_memory:
                self.remembered.append(STATE)
            if self.remembered:
                frames_back = range(config.memory_frames - 1, 0, -1)
                self.lags = tuple(frames * config.memory_stride for frames in frames_back)

    def window(self, obs: Observation) -> list[Observation]:
        """Return the earlier observations and the present one. At first, all are the present."""
        if not self.lags:
            return [obs]
        return [*(obs.past or [obs] * len(self.lags)), obs]

    def batch(self, obs: Observation, prompt: Sequence[str] | None) -> dict[str, Any]:
        """Return the preprocessor's input for `obs`, with images in [0, 1]."""
        features = self._features(obs)
        batch: dict[str, Any] = {"task": list(prompt or [""] * len(obs))}
        if self.remembered:
            earlier_features = [self._features(earlier) for earlier in self.window(obs)[:-1]]
            is_pad = torch.from_numpy(self._is_before_episode(obs)).to(self._device)
            for key in self.remembered:
                over_time = [*(earlier[key] for earlier in earlier_features), features[key]]
                features[key] = torch.stack(over_time, dim=1)
                batch[f"{key}_is_pad"] = is_pad
        for key, values in features.items():
            batch[self._key_before_renaming.get(key, key)] = values
        return batch

    def images(self, obs: Observation, feature: str) -> Tensor:
        """Return the frames for an image feature, as uint8 [B, 3, height, width]."""
        images = to_device(obs.images[self.camera_by_feature[feature]], self._device)
        resizes_itself = getattr(self._config, "image_resize_shape", None) is not None
        if self._traits.needs_trained_size and not resizes_itself:
            _, height, width = self._config.input_features[feature].shape
            images = resize_bytes(images, (height, width), "bilinear")
        return images

    def _features(self, obs: Observation) -> dict[str, Tensor]:
        """Return the tensor of each input feature at one control step."""
        features = {key: self.images(obs, key).contiguous() / 255 for key in self.camera_by_feature}
        start = 0
        for key, size in self.size_by_feature.items():
            features[key] = torch.tensor(obs.state[:, start : start + size], device=self._device)
            start += size
        return features

    def _is_before_episode(self, obs: Observation) -> Array:
        """Return whether each step of the window [B, steps] lies before the episode's start.

        The policy masks such steps. They are those whose action in `past_actions` is NaN.
        """
        is_before = np.zeros((len(obs), len(self.lags) + 1), bool)
        if not obs.past:
            is_before[:, :-1] = True
        elif obs.past_actions is not None:
            for index, lag in enumerate(self.lags):
                is_before[:, index] = np.isnan(obs.past_actions[:, -lag, 0])
        return is_before

    def _state_size(self, key: str, statistics: Mapping[str, Any]) -> int:
        """Return the length of a state feature.

        A fine-tune's config may keep the length of its base model, so the statistics count first,
        unless the policy pads them.
        """
        if key in statistics and not self._traits.keeps_padding:
            return max(np.shape(np.atleast_1d(values))[-1] for values in statistics[key].values())
        return self._config.input_features[key].shape[0]


class _CameraSteps(Pipeline):
    """The steps of a preprocessor file that show which cameras the training data had."""

    def __init__(self, folder: CheckpointFolder) -> None:
        for step in folder.json(PREPROCESSOR_FILE)["steps"]:
            name = step.get("registry_name")
            if name in (RENAME, NORMALIZE):
                self[name] = ProcessorStep(step["config"], folder, step.get("state_file"))


def match_cameras(
    folder: CheckpointFolder, card_cameras: Mapping[str, str] | None
) -> dict[str, str]:
    """Return the observation's camera for each image feature that is in use."""
    config = folder.json("config.json")
    if not image_features(config) and card_cameras is None:
        return {}
    cameras = read_cameras(config, _CameraSteps(folder), card_cameras)
    return dict(zip(cameras.features, cameras.names, strict=True))

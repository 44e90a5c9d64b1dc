"""`Processor`: converts observations into a VLA's inputs, and its outputs into actions.

A VLA is a vision-language-action model. Shapes: B observations, D state numbers, and chunks of H
actions with A numbers each. An export is a checkpoint that `vlatune export` converted to ONNX.
"""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from vlatune.backends.base import ModelInput
from vlatune.control.fingerprint import CORRECTIONS, NON_SQUARE_CORRECTIONS
from vlatune.models.vla.processor_config import ProcessorConfig
from vlatune.models.vla.serialize import TOKENIZER_FOLDER, Serializer, StoredClass
from vlatune.observation import Observation
from vlatune.spec import PolicySpec

# Stored fingerprints hold this sentence's tokens, so it must never change.
FINGERPRINT_SENTENCE = "Pick up the black bowl, and put it in the top drawer: 0 17 255"


class Processor(ABC):
    """Everything between the robot and a VLA's network. Each family has one subclass.

    `sizes` is the family's own record of what the processor must know about the network. It has at
    least `horizon` and `action_dim`, which are the shape of the noise.
    """

    # How the family's config, its sizes and any other classes of its own appear in export.json.
    STORED_CLASSES: ClassVar[Sequence[StoredClass]] = ()
    # What prefix.onnx calls its inputs: first the pixels, then the results of `text_and_state`.
    PREFIX_INPUT_NAMES: ClassVar[Sequence[str]] = ()

    def __init__(
        self, config: ProcessorConfig, tokenizer: Any, sizes: Any, device: torch.device
    ) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.sizes = sizes
        self.device = device
        # The state's normalizer stays on the host, where the prompt may need the state.
        config.action_normalizer.to(device)
        for transform in config.action_transforms:
            transform.to(device)

    # From an observation to the network's inputs

    @abstractmethod
    def images(self, obs: Observation) -> Tensor:
        """Return the resized images, [B, cameras, 3, height, width] on a 0–255 scale."""

    def pixels(self, images: Tensor) -> Tensor:
        """Convert the resized images into the input of the network's `embed_images`."""
        return images

    @abstractmethod
    def texts(self, prompts: Sequence[str], state: Tensor) -> list[str]:
        """Return the text to tokenize for each row. `state` is normalized, and on the host."""

    @abstractmethod
    def text_and_state(self, obs: Observation, images: Tensor) -> tuple[Any, ...]:
        """Tokenize, and return the arguments of `encode_prefix` that follow the image features."""

    @abstractmethod
    def time_input(self, t: float) -> Tensor:
        """Convert the solver's t, which runs from 1 to 0, into the input of `embed_time`."""

    def resize_cameras(self, obs: Observation) -> list[Tensor]:
        """Return each camera's frames after the config's resize, as [B, 3, height, width]."""
        cameras = [obs.images[name] for name in self.config.cameras]
        have_one_size = len({frames.shape for frames in cameras}) == 1
        if len(obs) == 1 and have_one_size:  # resizing them together launches fewer kernels
            return list(self.config.resize(np.concatenate(cameras), self.device).split(1))
        return [self.config.resize(frames, self.device) for frames in cameras]

    def normalized_state(self, obs: Observation) -> Tensor:
        """Return the state [B, D] in the model's units, on the host."""
        return self.config.state_normalizer.normalize(torch.from_numpy(obs.state))

    # Between the network's output and the robot's actions

    def to_robot_units(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Convert chunks [B, H, A] into actions. Relative actions need the raw `state` [B, D]."""
        actions = self.config.action_normalizer.unnormalize(chunk)
        for transform in self.config.action_transforms:
            actions = transform(actions, state)
        return actions

    def to_model_units(self, actions: Tensor, state: Tensor) -> Tensor:
        """Undo `to_robot_units`."""
        for transform in reversed(self.config.action_transforms):
            actions = transform.undo(actions, state)  # type: ignore[operator]
        return self.config.action_normalizer.normalize(actions)

    # Describing and saving the processing

    def policy_spec(self) -> PolicySpec:
        """Return the spec of a policy that has this processor."""
        config = self.config
        defaults = {knob: value for knob, (value, _origin) in config.defaults.items()}
        return PolicySpec(
            horizon=defaults["H"],
            action_dim=config.action_normalizer.size,
            s=defaults["s"],
            N=defaults["N"],
            cameras=config.cameras,
            state_dim=config.state_normalizer.size,
            gripper=config.gripper,
            latent_shape=(self.sizes.horizon, self.sizes.action_dim),
            large=True,
            groups=config.groups,
            reads_language=True,
        )

    def text_to_hash(self) -> str:
        """Return the text that stands for this processing in the checkpoint hash."""
        config = self.config
        zero_state = torch.zeros(1, config.state_normalizer.size)
        lines = [
            config.layout,
            config.state_normalizer,
            config.action_normalizer,
            *config.action_transforms,
            *self.texts(["an_example"], zero_state),
            *sorted(config.corrections),
        ]
        return "\n".join(map(str, lines))

    def fingerprint(self) -> dict[str, Any]:
        """Return the processing that a user's model card can change.

        A profile (a tuned setting, saved for serving) stores these keys and values, so that it is
        never served with other processing than it was measured with.
        """
        config = self.config
        serializer = Serializer(self.STORED_CLASSES)
        transforms = [config.state_normalizer, config.action_normalizer, *config.action_transforms]
        statistics = json.dumps(serializer.to_plain(transforms))
        tokens = self.tokenizer(FINGERPRINT_SENTENCE)["input_ids"]
        return {
            "view": serializer.fields_of(config.resize),
            "statistics": hashlib.sha256(statistics.encode()).hexdigest()[:16],
            "tokenizer": " ".join(map(str, tokens)),
            CORRECTIONS: dict(config.corrections),
            NON_SQUARE_CORRECTIONS: dict(config.non_square_corrections),
        }

    def facts(self) -> dict[str, str]:
        """Return a description of the processing for `vlatune check`, by topic."""
        config = self.config
        decoding = " ".join(map(str, config.action_transforms))
        if not decoding:
            decoding = (
                "Units are restored and nothing is added: actions are as its data set has them."
            )
        facts = {
            "statistics": f"state: {config.state_normalizer}; actions: {config.action_normalizer}",
            "decoding": decoding,
            "tokenizer": config.tokenizer_folder.name,
        }
        if config.trained_by:
            facts["trained by"] = config.trained_by
        return facts

    def model_input(self, obs: Observation) -> ModelInput:
        """Return the images and the text of the first observation, for `vlatune check`."""
        images = self.images(obs)[0].float().clamp(0, 255).round().to("cpu", torch.uint8)
        channels_last = images.permute(0, 2, 3, 1).numpy()
        texts = self.texts(prompts_of(obs), self.normalized_state(obs))
        return ModelInput(dict(zip(self.config.cameras, channels_last, strict=True)), texts[0])

    def save_files(self, folder: Path) -> None:
        """Write into an export the files that this processor needs besides export.json."""
        self.tokenizer.save_pretrained(folder / TOKENIZER_FOLDER)


def prompts_of(obs: Observation) -> Sequence[str]:
    """Return one prompt per row, which is empty where the observation has none."""
    return obs.prompt or [""] * len(obs)

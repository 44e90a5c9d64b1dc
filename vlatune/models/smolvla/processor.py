"""The inputs and outputs of SmolVLA.

Shapes: B observations, L text tokens, D state numbers, and chunks of H actions with A numbers each.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from vlatune.arrays import Array
from vlatune.backends.placement import to_tensor
from vlatune.errors import InputError
from vlatune.models.smolvla.architecture import Architecture
from vlatune.models.smolvla.network import SmolVlaSizes
from vlatune.models.transforms.images import to_device
from vlatune.models.transforms.text import pad_rows, require_length, require_vocabulary
from vlatune.models.vla import aloha
from vlatune.models.vla.processor import Processor, prompts_of
from vlatune.models.vla.processor_config import ProcessorConfig
from vlatune.models.vla.serialize import PROCESSOR_CONFIG_KEYS, StoredClass, same_names
from vlatune.observation import Observation

# The two tokens before each image and the one after it, if the checkpoint has image markers.
IMAGE_MARKERS = ("<fake_token_around_image>", "<global-img>", "<fake_token_around_image>")
# lerobot's adapt_to_pi_aloha is openpi's older conversion, but applied to normalized values.
ALOHA_ACTIONS = aloha.AlohaActions(add_state=None, old_gripper=True)


@dataclass(frozen=True)
class CornerLetterbox:
    """SmolVLA's image transform: fit the frame in a square, and pad its top or left with black."""

    side: int  # in pixels

    def __call__(self, frames: Array, device: torch.device) -> Tensor:
        images = to_device(frames, device).float()
        ratio = max(images.shape[2:]) / self.side
        height = max(int(images.shape[2] / ratio), 1)
        width = max(int(images.shape[3] / ratio), 1)
        if images.shape[2:] != (height, width):
            images = F.interpolate(images, (height, width), mode="bilinear")
        if height == width == self.side:
            return images
        left = self.side - width
        top = self.side - height
        return F.pad(images, (left, 0, top, 0))


@dataclass(frozen=True, kw_only=True)
class SmolVlaProcessorConfig(ProcessorConfig):
    """The settings of a SmolVLA checkpoint."""

    architecture: Architecture
    max_tokens: int  # the prompt's limit
    ends_with_newline: bool  # the prompt gets a final line break
    adapts_aloha: bool  # lerobot's adapt_to_pi_aloha


class SmolVlaProcessor(Processor):
    """Letterboxes the images, tokenizes the prompt and normalizes the state."""

    STORED_CLASSES = (
        StoredClass(
            "SmolVlaConfig",
            SmolVlaProcessorConfig,
            {
                **PROCESSOR_CONFIG_KEYS,
                **same_names("architecture", "max_tokens", "ends_with_newline", "adapts_aloha"),
            },
        ),
        StoredClass("SmolVlaArchitecture", Architecture, same_names(*Architecture._fields)),
        StoredClass("SmolVlaSizes", SmolVlaSizes, same_names(*SmolVlaSizes._fields)),
        StoredClass("CornerLetterbox", CornerLetterbox, same_names("side")),
    )
    PREFIX_INPUT_NAMES = ("images", "tokens", "attention_mask", "state", "marker_ids")

    config: SmolVlaProcessorConfig
    sizes: SmolVlaSizes

    def __init__(
        self,
        config: SmolVlaProcessorConfig,
        tokenizer: Any,
        sizes: SmolVlaSizes,
        device: torch.device,
    ) -> None:
        super().__init__(config, tokenizer, sizes, device)
        state_dim = config.state_normalizer.size
        action_dim = config.action_normalizer.size
        if state_dim > sizes.state_dim or action_dim > sizes.action_dim:
            raise InputError(
                f"The checkpoint's statistics have {state_dim} state and {action_dim} action "
                f"numbers, but its weights take at most {sizes.state_dim} and {sizes.action_dim}."
            )
        self._marker_ids = torch.tensor(self._find_marker_ids(), device=device)

    def images(self, obs: Observation) -> Tensor:
        """Return the letterboxed images, [B, cameras, 3, side, side].

        Image inputs that no camera fills are left out. That changes nothing, since lerobot masks
        their tokens and gives them no positions.
        """
        return torch.stack(self.resize_cameras(obs), dim=1)

    def texts(self, prompts: Sequence[str], state: Tensor) -> list[str]:
        """Return each row's full prompt."""
        if self.config.ends_with_newline:
            return [prompt.removesuffix("\n") + "\n" for prompt in prompts]
        return list(prompts)

    def text_and_state(
        self, obs: Observation, images: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return the tokens [B, L], their attention mask, the state [B, D] and the markers' ids."""
        state = self.normalized_state(obs)
        prompts = prompts_of(obs)
        token_rows = self.tokenizer(self.texts(prompts, state), verbose=False)["input_ids"]
        for prompt, row in zip(prompts, token_rows, strict=True):
            require_length(prompt, len(row), self.config.max_tokens)
        require_vocabulary(token_rows, self.sizes.vocabulary_size)
        tokens, attention_mask = pad_rows(token_rows, self.device)
        return tokens, attention_mask, to_tensor(state.numpy(), self.device), self._marker_ids

    def time_input(self, t: float) -> Tensor:
        """Return t in float64, in which lerobot computes the time embedding's phases."""
        return torch.tensor(t, dtype=torch.float64)

    def normalized_state(self, obs: Observation) -> Tensor:
        """Return the state [B, D] in the model's units, on the host."""
        state = super().normalized_state(obs)
        return aloha.state_to_pi(state, old_gripper=True) if self.config.adapts_aloha else state

    def to_robot_units(self, chunk: Tensor, state: Tensor) -> Tensor:
        """Convert chunks [B, H, A] into actions. Relative actions need the raw `state` [B, D]."""
        if self.config.adapts_aloha:
            chunk = ALOHA_ACTIONS(chunk, state)
        return super().to_robot_units(chunk, state)

    def to_model_units(self, actions: Tensor, state: Tensor) -> Tensor:
        """Undo `to_robot_units`."""
        chunk = super().to_model_units(actions, state)
        return ALOHA_ACTIONS.undo(chunk, state) if self.config.adapts_aloha else chunk

    def text_to_hash(self) -> str:
        """Add the architecture to the checkpoint hash, since part of it is from other folders."""
        architecture = json.dumps(self.config.architecture._asdict(), sort_keys=True)
        return f"{super().text_to_hash()}\n{architecture}"

    def facts(self) -> dict[str, str]:
        """Describe the processing, with ALOHA's conversion if it is on."""
        facts = super().facts()
        if self.config.adapts_aloha:
            conversion = "Joints and grippers are converted from pi's conventions to ALOHA's."
            facts["decoding"] = " ".join([conversion, *map(str, self.config.action_transforms)])
        return facts

    def _find_marker_ids(self) -> list[int]:
        """Return the ids of IMAGE_MARKERS, or zeros if the network uses no markers."""
        if not self.config.architecture.has_image_markers:
            return [0] * len(IMAGE_MARKERS)
        id_by_token = self.tokenizer.get_added_vocab()
        for marker in IMAGE_MARKERS:
            if marker not in id_by_token:
                raise InputError(
                    f"config.json sets add_image_special_tokens, but the tokenizer lacks {marker}. "
                    "Name the right one with `tokenizer` in a card."
                )
        marker_ids = [id_by_token[marker] for marker in IMAGE_MARKERS]
        require_vocabulary([marker_ids], self.sizes.vocabulary_size)
        return marker_ids

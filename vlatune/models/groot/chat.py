"""What the processors of GR00T N1.5, N1.6 and N1.7 share: a chat with the images inside it.

The chat is the text that the backbone reads. It holds the prompt, and one placeholder token for
each image, which is then repeated once for each of that image's tokens.
"""

import dataclasses
import functools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from vlatune.arrays import Array
from vlatune.backends.base import ModelInput
from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import open_tensors
from vlatune.models.groot.head import time_bucket
from vlatune.models.transforms.text import require_length, require_vocabulary
from vlatune.models.vla.processor import Processor, prompts_of
from vlatune.models.vla.processor_config import ProcessorConfig
from vlatune.observation import Observation
from vlatune.spec import PolicySpec

MAX_TEXT_TOKENS = 512
MAX_CACHED_LAYOUTS = 64
MAX_CACHED_PROMPTS = 1024
PATCH_TABLE_FILE = "patches.safetensors"  # in an export


@dataclass(frozen=True, kw_only=True)
class ChatProcessorConfig(ProcessorConfig):
    """The settings that every version of GR00T has."""

    formalize_prompt: bool = False  # put the prompt in lower case, with no punctuation
    # How many control steps ago each of a camera's earlier frames was taken, oldest first.
    frame_lags: tuple[int, ...] = ()
    # Whether it is unknown if training padded frames to a square. If so, they must be square.
    is_letterbox_unknown: bool = False


class ChatProcessor(Processor):
    """The base of GR00T's processors. A subclass writes the chat, and prepares the images."""

    config: ChatProcessorConfig

    def __init__(
        self,
        config: ChatProcessorConfig,
        tokenizer: Any,
        sizes: Any,
        device: torch.device,
        *,
        image_token_id: int,  # the id of an image's placeholder
        image_count: int,  # images per chat
    ) -> None:
        super().__init__(config, tokenizer, sizes, device)
        self._image_token_id = image_token_id
        self._image_count = image_count
        # The same prompt comes back at every replan.
        self._cached_tokens = functools.lru_cache(MAX_CACHED_PROMPTS)(self._tokenize)

    @abstractmethod
    def _chat_text(self, prompt: str) -> str:
        """Return the chat for a prompt, with one placeholder token for each image."""

    def texts(self, prompts: Sequence[str], state: Tensor) -> list[str]:
        """Return each prompt in the chat format."""
        return [self._chat_text(prompt) for prompt in prompts]

    def time_input(self, t: float) -> Tensor:
        """Convert the solver's t, which runs from 1 (noise) to 0, into GR00T's time bucket."""
        return time_bucket(t, self.sizes.time_buckets)

    def policy_spec(self) -> PolicySpec:
        """Add the earlier steps whose frames the model reads, and any need for square frames."""
        return dataclasses.replace(
            super().policy_spec(),
            history=len(self.config.frame_lags),
            history_lags=self.config.frame_lags,
            needs_square_frames=self.config.is_letterbox_unknown,
        )

    def facts(self) -> dict[str, str]:
        """Add a note on any past frames to what `vlatune check` prints."""
        facts = super().facts()
        if self.config.frame_lags:
            lags = " and ".join(map(str, self.config.frame_lags))
            facts["history"] = f"The model also reads each camera's frame from {lags} steps before."
        return facts

    def model_input(self, obs: Observation) -> ModelInput:
        """Return the images of the first observation, with any earlier ones, and its text."""
        cameras = self.config.cameras
        lags = self.config.frame_lags
        names = [f"{camera} {lag} steps before" for lag in lags for camera in cameras]
        images = self.images(obs)[0].permute(0, 2, 3, 1).cpu().numpy()
        images_by_name = dict(zip([*names, *cameras], images, strict=True))
        return ModelInput(images_by_name, self._chat_text(prompts_of(obs)[0]))

    def _tokenize(self, prompt: str, tokens_per_image: int) -> Array:
        """Return the chat's token ids, with each image's placeholder repeated for its tokens."""
        token_ids = self.tokenizer(self._chat_text(prompt), verbose=False)["input_ids"]
        require_length(prompt, len(token_ids), MAX_TEXT_TOKENS)
        require_vocabulary([token_ids], self.sizes.vocabulary_size)
        is_image = np.equal(token_ids, self._image_token_id)
        if is_image.sum() != self._image_count:
            raise InputError(
                f"The prompt {prompt[:40]!r} comes to {is_image.sum()} image tokens for "
                f"{self._image_count} images. If it contains the token that this model reserves "
                "for its images, remove that word. Otherwise the tokenizer is not this backbone's."
            )
        return np.repeat(token_ids, np.where(is_image, tokens_per_image, 1))


def save_patch_table(patch_table: Tensor, folder: Path) -> None:
    """Write a vision tower's position embedding into an export, whose processor resizes it."""
    (folder / PATCH_TABLE_FILE).write_bytes(safetensors.torch.save({"table": patch_table}))


def load_patch_table(folder: CheckpointFolder, device: torch.device) -> Tensor:
    """Read the position embedding that `save_patch_table` wrote."""
    return open_tensors(folder.file(PATCH_TABLE_FILE)).get_tensor("table").to(device)

"""The inputs and outputs of GR00T N1.7, whose vision-language backbone is Qwen3-VL.

Shapes: B observations and L tokens. An export is a checkpoint that `vlatune export` converted to
ONNX. A letterbox pads a frame to a square.
"""

import dataclasses
import functools
import logging
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from vlatune.backends.base import ModelInput
from vlatune.backends.placement import to_tensor
from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.groot.head import time_bucket
from vlatune.models.groot.images import LETTERBOX_ADVICE, FixedCrop, require_square_frames
from vlatune.models.groot.network import GrootLayout, GrootShape
from vlatune.models.groot.qwen import patch_grid
from vlatune.models.groot.sizes import GrootSizes
from vlatune.models.transforms.images import resize_bytes
from vlatune.models.transforms.text import groot_text, pad_rows, require_length, require_vocabulary
from vlatune.models.vla.parts import patchify
from vlatune.models.vla.processor import Processor, prompts_of
from vlatune.models.vla.processor_config import ProcessorConfig
from vlatune.models.vla.serialize import (
    PROCESSOR_CONFIG_KEYS,
    TOKENIZER_FOLDER,
    Filler,
    Omissible,
    StoredClass,
    same_names,
)
from vlatune.spec import Array, Observation, PolicySpec

log = logging.getLogger("vlatune")

MAX_TEXT_TOKENS = 512
MAX_CACHED_LAYOUTS = 64
MAX_CACHED_PROMPTS = 1024
IMAGE_SETTINGS_FILE = "preprocessor_config.json"  # in the tokenizer's folder
PATCH_TABLE_FILE = "patches.safetensors"  # in an export


@dataclass(frozen=True, kw_only=True)
class GrootProcessorConfig(ProcessorConfig):
    """The settings of a GR00T checkpoint."""

    shape: GrootShape | None = None  # None in an export, whose graphs hold the architecture
    formalize_prompt: bool  # whether the prompt is put in lower case, with no punctuation
    frames_per_camera: int
    # How many steps ago each of the earlier frames was taken, oldest first. If there are several
    # frames and no lags, they are all the present one, as lerobot trains.
    frame_lags: tuple[int, ...] = ()
    is_letterbox_unknown: bool = False  # if so, only square frames are accepted


def read_image_settings(tokenizer_folder: CheckpointFolder) -> Any:
    """Return Qwen's image processor, of which only the settings are used."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    try:
        return Qwen2VLImageProcessorPil.from_pretrained(tokenizer_folder.path)
    except OSError:
        raise InputError(f"{tokenizer_folder.name} has no {IMAGE_SETTINGS_FILE}.") from None


class GrootProcessor(Processor):
    """Cuts the images into patches, and lays them out with the prompt in Qwen's chat format."""

    STORED_CLASSES = (
        StoredClass(
            "GrootRecipe",
            GrootProcessorConfig,
            {
                **PROCESSOR_CONFIG_KEYS,
                "shape": Filler(None),
                "formalise": "formalize_prompt",
                "frames": "frames_per_camera",
                "frame_lags": Omissible("frame_lags", ()),
                "is_letterbox_unknown": Omissible("is_letterbox_unknown", False),
            },
        ),
        StoredClass("FixedCrop", FixedCrop, same_names("target", "crop", "letterbox")),
        StoredClass(
            "Sizes",
            GrootSizes,
            {
                "horizon": "horizon",
                "action_dim": "action_dim",
                "vocabulary": "vocabulary_size",
                "image_size": Filler(0),
                "is_pi05": Filler(False),
                **same_names("patch", "merge", "vision_heads", "image_token", "time_buckets"),
            },
        ),
    )
    # "real" is the attention mask.
    PREFIX_INPUT_NAMES = ("patches", "tokens", "real", "state", "layout")

    config: GrootProcessorConfig
    sizes: GrootSizes

    def __init__(
        self,
        config: GrootProcessorConfig,
        tokenizer: Any,
        sizes: GrootSizes,
        patch_table: Tensor,
    ) -> None:
        """`patch_table` is the vision tower's position embedding, on the network's device."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        super().__init__(config, tokenizer, sizes, patch_table.device)
        has_lost_its_lags = config.frames_per_camera > 1 and not config.frame_lags
        if has_lost_its_lags and config.layout.startswith("NVIDIA"):
            log.warning(
                "An earlier vlatune wrote this export, which repeats the present frame where the "
                "model was trained on past ones. Export the checkpoint again."
            )
        settings = read_image_settings(config.tokenizer_folder)
        self._patch_table = patch_table
        self._image_count = len(config.cameras) * config.frames_per_camera
        self._token_side = sizes.patch * sizes.merge  # in pixels
        self._size_in_whole_tokens = functools.partial(
            smart_resize,
            factor=self._token_side,
            min_pixels=settings.size["shortest_edge"],
            max_pixels=settings.size["longest_edge"],
        )
        # These two are on the images' own 0–255 scale.
        mean = torch.tensor(settings.image_mean, device=self.device).view(-1, 1, 1)
        std = torch.tensor(settings.image_std, device=self.device).view(-1, 1, 1)
        self._mean = mean / settings.rescale_factor
        self._std = std / settings.rescale_factor
        self._cached_layout = functools.lru_cache(MAX_CACHED_LAYOUTS)(self._build_layout)
        # The same prompt comes back at every replan.
        self._cached_tokens = functools.lru_cache(MAX_CACHED_PROMPTS)(self._tokenize)

    def images(self, obs: Observation) -> Tensor:
        """Return every camera's image at the oldest step, then at each later one."""
        present = self._images_at_one_step(obs)
        if not self.config.frame_lags:
            return present
        # At an episode's start there is no past, and NVIDIA's clients repeat the first frame.
        past = [self._images_at_one_step(earlier) for earlier in obs.past]
        past = past or [present] * len(self.config.frame_lags)
        return torch.cat([*past, present], dim=1)

    def _images_at_one_step(self, obs: Observation) -> Tensor:
        """Return the cropped images, resized again to a whole number of tokens on each side."""
        if self.config.is_letterbox_unknown:
            require_square_frames(obs.images, self.config.cameras)
        images = [
            resize_bytes(image, self._size_in_whole_tokens(*image.shape[2:]), "bicubic")
            for image in self.resize_cameras(obs)
        ]
        if len({image.shape for image in images}) > 1:
            raise InputError("This checkpoint's cameras must all have the same aspect ratio.")
        return torch.stack(images, dim=1)

    def pixels(self, images: Tensor) -> Tensor:
        """Return normalized patches. The present frame is repeated if it was so in training."""
        patches = patchify((images - self._mean) / self._std, self.sizes.patch, self.sizes.merge)
        if self.config.frames_per_camera > 1 and not self.config.frame_lags:
            return patches.repeat(1, self.config.frames_per_camera, 1, 1)
        return patches

    def texts(self, prompts: Sequence[str], state: Tensor) -> list[str]:
        """Return each prompt in the chat format."""
        return [self._chat_text(prompt) for prompt in prompts]

    def text_and_state(
        self, obs: Observation, images: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, GrootLayout]:
        """Return the tokens [B, L], their attention mask, the normalized state and the layout."""
        state = self.normalized_state(obs)
        rows = images.shape[3] // self._token_side
        columns = images.shape[4] // self._token_side
        token_rows = [self._cached_tokens(prompt, rows * columns) for prompt in prompts_of(obs)]
        tokens, attention_mask = pad_rows(token_rows, self.device)
        # The images come before the prompt, so they lie at the same indices in every row.
        image_indices = np.flatnonzero(token_rows[0] == self.sizes.image_token)
        layout = self._cached_layout(image_indices.tobytes(), tokens.shape[1], rows, columns)
        return tokens, attention_mask, to_tensor(state.numpy(), self.device), layout

    def time_input(self, t: float) -> Tensor:
        """Return the bucket of GR00T's own time, which runs from 0 (noise) to 1."""
        return time_bucket(t, self.sizes.time_buckets)

    def policy_spec(self) -> PolicySpec:
        """Add the earlier steps whose frames the model reads."""
        return dataclasses.replace(
            super().policy_spec(),
            history=len(self.config.frame_lags),
            history_lags=self.config.frame_lags,
            needs_square_frames=self.config.is_letterbox_unknown,
        )

    def facts(self) -> dict[str, str]:
        """Add notes on past frames, and on a letterbox that the model card must still state."""
        config = self.config
        facts = super().facts()
        if config.frame_lags:
            lags = " and ".join(map(str, config.frame_lags))
            facts["history"] = f"The model also reads each camera's frame from {lags} steps before."
        elif config.frames_per_camera > 1:
            facts["history"] = (
                f"The model takes {config.frames_per_camera} frames of each camera. "
                "All of them are the present one, as when lerobot trains it."
            )
        if config.is_letterbox_unknown:
            facts["letterbox"] = (
                "The files do not tell whether frames were padded to a square in training, so "
                f"only square ones are accepted. For others: {LETTERBOX_ADVICE}"
            )
        return facts

    def model_input(self, obs: Observation) -> ModelInput:
        """Return the images of the first observation, with any earlier ones, and its text."""
        cameras = self.config.cameras
        lags = self.config.frame_lags
        names = [f"{camera} {lag} steps before" for lag in lags for camera in cameras]
        images = self.images(obs)[0].permute(0, 2, 3, 1).cpu().numpy()
        images_by_name = dict(zip([*names, *cameras], images, strict=True))
        return ModelInput(images_by_name, self._chat_text(prompts_of(obs)[0]))

    def save_files(self, folder: Path) -> None:
        """Write the tokenizer, the image settings and the patch table."""
        super().save_files(folder)
        image_settings = self.config.tokenizer_folder.file(IMAGE_SETTINGS_FILE)
        shutil.copy(image_settings, folder / TOKENIZER_FOLDER)
        table_bytes = safetensors.torch.save({"table": self._patch_table})
        (folder / PATCH_TABLE_FILE).write_bytes(table_bytes)

    def _build_layout(
        self, image_indices: bytes, length: int, rows: int, columns: int
    ) -> GrootLayout:
        """Lay out `length` tokens with images of `rows` × `columns` tokens each.

        The indices come as the bytes of an int64 array, so that they can be a cache key.
        """
        is_image = np.zeros(length, bool)
        is_image[np.frombuffer(image_indices, np.int64)] = True
        merge = self.sizes.merge
        return GrootLayout(
            grid=patch_grid(self._patch_table, rows * merge, columns * merge, self.sizes),
            positions=to_tensor(_rope_positions(is_image, rows, columns)[:, None], self.device),
            image_at=to_tensor(np.flatnonzero(is_image), self.device),
            text_at=to_tensor(np.flatnonzero(~is_image), self.device),
        )

    def _chat_text(self, prompt: str) -> str:
        """Return one user turn, with a placeholder for each image and then the prompt."""
        content = [{"type": "image", "image": ""} for _ in range(self._image_count)]
        content.append({"type": "text", "text": groot_text(prompt, self.config.formalize_prompt)})
        turn = {"role": "user", "content": content}
        return self.tokenizer.apply_chat_template([turn], tokenize=False)

    def _tokenize(self, prompt: str, tokens_per_image: int) -> Array:
        """Return the chat's token ids, with each image's placeholder repeated for its tokens."""
        token_ids = self.tokenizer(self._chat_text(prompt), verbose=False)["input_ids"]
        require_length(prompt, len(token_ids), MAX_TEXT_TOKENS)
        require_vocabulary([token_ids], self.sizes.vocabulary_size)
        is_image = np.equal(token_ids, self.sizes.image_token)
        if is_image.sum() != self._image_count:
            raise InputError(
                f"The prompt {prompt[:40]!r} comes to {is_image.sum()} image tokens for "
                f"{self._image_count} images. The prompt names that token itself, or the tokenizer "
                "is not this backbone's."
            )
        return np.repeat(token_ids, np.where(is_image, tokens_per_image, 1))


def _rope_positions(is_image: Array, rows: int, columns: int) -> Array:
    """Return Qwen's rotary position (time, row, column) of each token, [3, L].

    A text token advances all three by one. An image's tokens share a time, and add their row and
    their column to the other two.
    """
    positions = np.empty((3, len(is_image)), np.int64)
    image_offsets = np.indices((1, rows, columns)).reshape(3, -1)
    index = 0
    position = 0
    while index < len(is_image):
        if is_image[index]:
            positions[:, index : index + rows * columns] = position + image_offsets
            index += rows * columns
            position += max(rows, columns)
        else:
            positions[:, index] = position
            index += 1
            position += 1
    return positions

"""The inputs and outputs of GR00T N1.7, whose vision-language backbone is Qwen3-VL.

Shapes: B observations and L tokens. An export is a checkpoint that `vlatune export` converted to
ONNX. A letterbox pads a frame to a square.
"""

import functools
import logging
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlatune.arrays import Array
from vlatune.backends.placement import to_tensor
from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.groot.chat import (
    MAX_CACHED_LAYOUTS,
    ChatProcessor,
    ChatProcessorConfig,
    save_patch_table,
)
from vlatune.models.groot.images import LETTERBOX_ADVICE, FixedCrop, require_square_frames
from vlatune.models.groot.network import GrootLayout, GrootShape
from vlatune.models.groot.qwen import patch_grid
from vlatune.models.groot.sizes import GrootSizes
from vlatune.models.transforms.images import resize_bytes
from vlatune.models.transforms.text import groot_text, pad_rows
from vlatune.models.vla.parts import patchify
from vlatune.models.vla.processor import prompts_of
from vlatune.models.vla.serialize import (
    PROCESSOR_CONFIG_KEYS,
    TOKENIZER_FOLDER,
    Filler,
    Omissible,
    StoredClass,
    same_names,
)
from vlatune.observation import Observation

log = logging.getLogger("vlatune")

IMAGE_SETTINGS_FILE = "preprocessor_config.json"  # in the tokenizer's folder


@dataclass(frozen=True, kw_only=True)
class GrootProcessorConfig(ChatProcessorConfig):
    """The settings of a GR00T checkpoint."""

    shape: GrootShape | None = None  # None in an export, whose graphs hold the architecture
    # If there are several and no `frame_lags`, they are all the present frame, as lerobot trains.
    frames_per_camera: int


def read_image_settings(tokenizer_folder: CheckpointFolder) -> Any:
    """Return Qwen's image processor, of which only the settings are used."""
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    try:
        return Qwen2VLImageProcessorPil.from_pretrained(tokenizer_folder.path)
    except OSError:
        raise InputError(f"{tokenizer_folder.name} has no {IMAGE_SETTINGS_FILE}.") from None


class GrootProcessor(ChatProcessor):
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

        super().__init__(
            config,
            tokenizer,
            sizes,
            patch_table.device,
            image_token_id=sizes.image_token,
            image_count=len(config.cameras) * config.frames_per_camera,
        )
        has_lost_its_lags = config.frames_per_camera > 1 and not config.frame_lags
        if has_lost_its_lags and config.layout.startswith("NVIDIA"):
            log.warning(
                "An earlier vlatune wrote this export, which repeats the present frame where the "
                "model was trained on past ones. Export the checkpoint again."
            )
        settings = read_image_settings(config.tokenizer_folder)
        self._patch_table = patch_table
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

    def facts(self) -> dict[str, str]:
        """Add notes on repeated frames, and on a letterbox that the model card must still state."""
        config = self.config
        facts = super().facts()
        if config.frames_per_camera > 1 and not config.frame_lags:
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

    def save_files(self, folder: Path) -> None:
        """Write the tokenizer, the image settings and the patch table."""
        super().save_files(folder)
        image_settings = self.config.tokenizer_folder.file(IMAGE_SETTINGS_FILE)
        shutil.copy(image_settings, folder / TOKENIZER_FOLDER)
        save_patch_table(self._patch_table, folder)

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

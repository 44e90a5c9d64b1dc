"""The inputs and outputs of GR00T N1.5 and N1.6.

Shapes: B observations, V camera views of each, and L tokens per row, of which I are image tokens.

A card is the user's TOML file of what a checkpoint's own files do not say. An export is the folder
that `vlatune export` writes, with the network as ONNX graphs.
"""

import functools
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlatune.arrays import Array
from vlatune.backends.placement import to_tensor
from vlatune.errors import InputError
from vlatune.models.groot.chat import (
    MAX_CACHED_LAYOUTS,
    ChatProcessor,
    ChatProcessorConfig,
    save_patch_table,
)
from vlatune.models.groot.images import FixedCrop
from vlatune.models.groot_eagle.backbone import MERGE, patch_positions
from vlatune.models.groot_eagle.encodings import (
    JoinedNormalizer,
    StateFeature,
    Threshold,
    encode_state,
)
from vlatune.models.groot_eagle.images import (
    CropAndStretch,
    Stretch,
    resize_with_pillow,
)
from vlatune.models.groot_eagle.network import EagleShape, EagleSizes
from vlatune.models.transforms.images import to_device
from vlatune.models.transforms.text import pad_rows
from vlatune.models.vla.parts import patchify
from vlatune.models.vla.processor import prompts_of
from vlatune.models.vla.serialize import PROCESSOR_CONFIG_KEYS, Filler, StoredClass, same_names
from vlatune.observation import Observation

# Eagle's chat format. It is fixed in NVIDIA's source code, and is not the tokenizer's own template.
IMAGE_TOKEN = "<IMG_CONTEXT>"
CHAT_START = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\n"
CHAT_END = "<|im_end|>\n"
REPLY_START = "<|im_start|>assistant\n"
SPECIAL_TOKENS = (IMAGE_TOKEN, "<img>", "</img>", "<|im_start|>", "<|im_end|>")
# The limits on the number of tokens in one of N1.6's images.
MIN_IMAGE_TOKENS = 4
MAX_IMAGE_TOKENS = 4096
LETTERBOX_ADVICE = (
    "NVIDIA's N1.6 code has padded frames to a square since 24 February 2026, and the checkpoint "
    "does not say whether that code trained it. In a card, set `letterbox = true` if LetterBoxPad "
    "is in gr00t/model/gr00t_n1d6/image_augmentations.py of the clone that trained it, and "
    "otherwise `letterbox = false`."
)
CPU = torch.device("cpu")


@dataclass(frozen=True, kw_only=True)
class EagleProcessorConfig(ChatProcessorConfig):
    """The settings of an N1.5 or N1.6 checkpoint."""

    shape: EagleShape | None = None  # None in an export, whose graphs hold the architecture
    state_features: Sequence[StateFeature] = ()  # in order; they follow the state's normalizer
    default_prompt: str = ""  # for an observation that has none
    prompt_as_list: bool = False  # write the prompt as ['prompt'], as lerobot does


def _stored_classes(config_tag: str) -> tuple[StoredClass, ...]:
    """Return the classes of an export. `config_tag` tells N1.5's exports from N1.6's."""
    config_keys = {
        **PROCESSOR_CONFIG_KEYS,
        "shape": Filler(None),
        **same_names("state_features", "default_prompt", "formalize_prompt", "prompt_as_list"),
        **same_names("frame_lags", "is_letterbox_unknown"),
    }
    size_keys = same_names("horizon", "action_dim", "vocabulary_size", "patch", "time_buckets")
    normalizer_keys = same_names("mode", "offset", "unit", "shift", "clipped")
    return (
        StoredClass(config_tag, EagleProcessorConfig, config_keys),
        StoredClass("EagleSizes", EagleSizes, size_keys),
        StoredClass("JoinedNormalizer", JoinedNormalizer, normalizer_keys),
        StoredClass("StateFeature", StateFeature, same_names("kind", "start", "stop")),
        StoredClass("Threshold", Threshold, same_names("indices")),
        StoredClass("CropAndStretch", CropAndStretch, same_names("side", "fraction")),
        StoredClass("Stretch", Stretch, same_names("side")),
        StoredClass("FixedCrop", FixedCrop, same_names("target", "crop", "letterbox")),
    )


class EagleProcessor(ChatProcessor):
    """What N1.5 and N1.6 share: the encoding of the state, and a chat with the images in it."""

    config: EagleProcessorConfig
    sizes: EagleSizes

    def __init__(
        self, config: EagleProcessorConfig, tokenizer: Any, sizes: EagleSizes, device: torch.device
    ) -> None:
        super().__init__(
            config,
            tokenizer,
            sizes,
            device,
            image_token_id=tokenizer.convert_tokens_to_ids(IMAGE_TOKEN),
            image_count=len(config.cameras) * (len(config.frame_lags) + 1),
        )
        if config.action_normalizer.size > sizes.action_dim:
            raise InputError(
                f"The checkpoint's action groups have {config.action_normalizer.size} numbers, but "
                f"its network gives only {sizes.action_dim}. Check that the statistics and any "
                "data config are those that it was trained with."
            )

    @abstractmethod
    def _arrange_chat(self, instruction: str, image_placeholders: str) -> str:
        """Return the whole chat, from the text of its two parts."""

    def text_to_hash(self) -> str:
        """Add the state's features to the text that the checkpoint hash covers."""
        return "\n".join([super().text_to_hash(), *map(str, self.config.state_features)])

    def facts(self) -> dict[str, str]:
        """Add the state's features to what `vlatune check` prints."""
        facts = super().facts()
        if self.config.state_features:
            facts["state encoding"] = " ".join(map(str, self.config.state_features))
        return facts

    def _encoded_state(self, obs: Observation) -> Tensor:
        """Return the state [B, numbers] as the network reads it, on its device."""
        state = encode_state(self.normalized_state(obs), self.config.state_features)
        return to_tensor(state.numpy(), self.device)

    def _lay_out(self, obs: Observation, tokens_per_image: int) -> tuple[Tensor, Tensor, Array]:
        """Return the tokens [B, L], their attention mask, and a NumPy mask of the image tokens."""
        token_rows = [self._cached_tokens(prompt, tokens_per_image) for prompt in prompts_of(obs)]
        tokens, attention_mask = pad_rows(token_rows, self.device)
        is_image = np.zeros(tokens.shape, bool)
        for index, token_ids in enumerate(token_rows):
            is_image[index, : len(token_ids)] = token_ids == self._image_token_id
        return tokens, attention_mask, is_image

    def _indices_of(self, mask: Array) -> Tensor:
        """Return the indices at which each row of a mask [B, L] is true. Each has equally many."""
        _rows, columns = np.nonzero(mask)
        return to_tensor(columns.reshape(len(mask), -1), self.device)

    def _chat_text(self, prompt: str) -> str:
        """Return the chat for a prompt, with one placeholder token for each image."""
        config = self.config
        instruction = prompt or config.default_prompt
        if config.formalize_prompt:
            instruction = re.sub(r"[^\w\s]", "", instruction.lower())
        if config.prompt_as_list:
            instruction = str([str(instruction)])
        numbers = range(1, self._image_count + 1)
        placeholders = "".join(f"<image {number}><img>{IMAGE_TOKEN}</img>" for number in numbers)
        return self._arrange_chat(instruction, placeholders)


class N15Processor(EagleProcessor):
    """N1.5's inputs: square images of one size, and then the prompt."""

    STORED_CLASSES = _stored_classes("GrootN15Config")
    PREFIX_INPUT_NAMES = ("pixels", "tokens", "attention_mask", "state", "image_indices")

    def images(self, obs: Observation) -> Tensor:
        """Return the resized images, uint8 [B, V, 3, side, side]."""
        return torch.stack(self.resize_cameras(obs), dim=1)

    def pixels(self, images: Tensor) -> Tensor:
        """Return the images in [−1, 1]."""
        return _to_siglip_range(images)

    def text_and_state(self, obs: Observation, images: Tensor) -> tuple[Tensor, ...]:
        """Return the tokens, their attention mask, the state, and the image tokens' indices."""
        tokens_per_side = images.shape[3] // self.sizes.patch
        tokens, attention_mask, is_image = self._lay_out(obs, tokens_per_side**2)
        return tokens, attention_mask, self._encoded_state(obs), self._indices_of(is_image)

    def _arrange_chat(self, instruction: str, image_placeholders: str) -> str:
        return CHAT_START + image_placeholders + instruction + CHAT_END + REPLY_START


class N16Processor(EagleProcessor):
    """N1.6's inputs: the prompt, and then images of any size, cut into patches."""

    STORED_CLASSES = _stored_classes("GrootN16Config")
    PREFIX_INPUT_NAMES = (
        "patches",
        "tokens",
        "attention_mask",
        "state",
        "image_indices",
        "text_indices",
        "position_embedding",
    )

    def __init__(
        self, config: EagleProcessorConfig, tokenizer: Any, sizes: EagleSizes, patch_table: Tensor
    ) -> None:
        """`patch_table` is the vision tower's position embedding, on the network's device."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        super().__init__(config, tokenizer, sizes, patch_table.device)
        self._patch_table = patch_table
        token_side = sizes.patch * MERGE  # in pixels
        self._size_in_whole_tokens = functools.partial(
            smart_resize,
            factor=token_side,
            min_pixels=MIN_IMAGE_TOKENS * token_side**2,
            max_pixels=MAX_IMAGE_TOKENS * token_side**2,
        )
        self._cached_positions = functools.lru_cache(MAX_CACHED_LAYOUTS)(
            functools.partial(patch_positions, patch_table)
        )

    def images(self, obs: Observation) -> Tensor:
        """Return every camera's image at the oldest step, then at each later one."""
        steps = [obs]
        if self.config.frame_lags:
            # At an episode's start there is no past, and NVIDIA's clients repeat the first frame.
            past = obs.past or [obs] * len(self.config.frame_lags)
            steps = [*past, obs]
        views = [
            self._resize(camera, step.images[camera])
            for step in steps
            for camera in self.config.cameras
        ]
        if len({images.shape for images in views}) > 1:
            raise InputError("This checkpoint's cameras must all have the same aspect ratio.")
        return torch.stack(views, dim=1)

    def pixels(self, images: Tensor) -> Tensor:
        """Return flat patches in [−1, 1]."""
        return patchify(_to_siglip_range(images), self.sizes.patch, MERGE)

    def text_and_state(self, obs: Observation, images: Tensor) -> tuple[Tensor, ...]:
        """Return the arguments of `N16Network.encode_prefix` that follow the patches."""
        rows = images.shape[3] // self.sizes.patch
        columns = images.shape[4] // self.sizes.patch
        tokens, attention_mask, is_image = self._lay_out(obs, rows * columns // MERGE**2)
        return (
            tokens,
            attention_mask,
            self._encoded_state(obs),
            self._indices_of(is_image),
            self._indices_of(~is_image),
            self._cached_positions(rows, columns),
        )

    def facts(self) -> dict[str, str]:
        """Add a note if the card must still say whether training padded frames to a square."""
        facts = super().facts()
        if self.config.is_letterbox_unknown:
            facts["letterbox"] = f"Only square frames are accepted. {LETTERBOX_ADVICE}"
        return facts

    def save_files(self, folder: Path) -> None:
        """Write the tokenizer and the patch table."""
        super().save_files(folder)
        save_patch_table(self._patch_table, folder)

    def _arrange_chat(self, instruction: str, image_placeholders: str) -> str:
        return CHAT_START + instruction + image_placeholders + CHAT_END

    def _resize(self, camera: str, frames: Array) -> Tensor:
        """Crop one camera's frames, and resize them to a whole number of tokens on each side."""
        _, height, width, _ = frames.shape
        if self.config.is_letterbox_unknown and height != width:
            raise InputError(
                f"The camera {camera!r} is {height} by {width}, not square. {LETTERBOX_ADVICE}"
            )
        cropped = self.config.resize(frames, CPU)
        size = self._size_in_whole_tokens(*cropped.shape[2:])
        return to_device(resize_with_pillow(cropped, *size), self.device)


def _to_siglip_range(images: Tensor) -> Tensor:
    """Convert images on a scale of 0 to 255 into SigLIP's scale of −1 to 1."""
    return images / 127.5 - 1

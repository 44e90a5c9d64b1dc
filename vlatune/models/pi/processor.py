"""The inputs and outputs of pi0 and pi0.5.

Shapes: B observations, L text tokens and D state numbers. To letterbox a frame is to fit it in a
square and pad the rest. "Upstream" is the code that trains these models: openpi and lerobot.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlatune.backends.placement import to_tensor
from vlatune.errors import InputError
from vlatune.models.pi.network import PiSizes
from vlatune.models.pi.pillow_letterbox import PillowLetterbox
from vlatune.models.transforms.text import PiPrompt, pad_rows, require_length, require_vocabulary
from vlatune.models.vla import aloha
from vlatune.models.vla.processor import Processor, prompts_of
from vlatune.models.vla.processor_config import ProcessorConfig
from vlatune.models.vla.serialize import (
    PROCESSOR_CONFIG_KEYS,
    Filler,
    Serializer,
    StoredClass,
    same_names,
)
from vlatune.observation import Observation


@dataclass(frozen=True, kw_only=True)
class PiProcessorConfig(ProcessorConfig):
    """The settings of a pi0 or pi0.5 checkpoint."""

    prompt: PiPrompt
    image_size: int  # the side of a square image, in pixels
    time_periods: tuple[float, float] = (4e-3, 4.0)  # the time embedding's shortest and longest


class PiProcessor(Processor):
    """Letterboxes the images and tokenizes the prompt, into which pi0.5 also writes the state."""

    # How these classes appear in the export.json of an ONNX export: each key, with its attribute.
    STORED_CLASSES = (
        StoredClass(
            "PiRecipe",
            PiProcessorConfig,
            {
                **PROCESSOR_CONFIG_KEYS,
                "prompt": "prompt",
                "image_size": "image_size",
                "periods": "time_periods",
            },
        ),
        StoredClass(
            "PiPrompt", PiPrompt, same_names("max_tokens", "state_numbers", "tidy", "newline")
        ),
        StoredClass(
            "Sizes",
            PiSizes,
            {
                "horizon": "horizon",
                "action_dim": "action_dim",
                "vocabulary": "vocabulary_size",
                "image_size": "image_size",
                "is_pi05": "is_pi05",
                "patch": Filler(0),
                "merge": Filler(0),
                "vision_heads": Filler(0),
                "image_token": Filler(0),
                "time_buckets": Filler(0),
            },
        ),
        StoredClass("PillowLetterbox", PillowLetterbox, same_names("side")),
        *aloha.STORED_CLASSES,
    )
    PREFIX_INPUT_NAMES = ("images", "tokens", "real", "state")  # "real" is the attention mask

    config: PiProcessorConfig
    sizes: PiSizes

    def __init__(
        self, config: PiProcessorConfig, tokenizer: Any, sizes: PiSizes, device: torch.device
    ) -> None:
        super().__init__(config, tokenizer, sizes, device)
        weights_family = "pi0.5" if sizes.is_pi05 else "pi0"
        if config.family != weights_family:
            raise InputError(
                f"config.json says {config.family}, but the weights are {weights_family}."
            )
        if config.image_size != sizes.image_size:
            raise InputError(
                f"The checkpoint's images are {config.image_size} pixels wide, but its vision "
                f"tower takes {sizes.image_size}."
            )

    def images(self, obs: Observation) -> Tensor:
        """Return the letterboxed images, [B, cameras, 3, side, side].

        Camera inputs that the model has and the robot lacks are left out. That changes nothing,
        since upstream masks their tokens and gives them no positions.
        """
        return torch.stack(self.resize_cameras(obs), dim=1).float()

    def texts(self, prompts: Sequence[str], state: Tensor) -> list[str]:
        """Return each row's full prompt."""
        return list(map(self.config.prompt.text, prompts, state.numpy()))

    def text_and_state(self, obs: Observation, images: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the tokens [B, L], their attention mask [B, L] and the normalized state [B, D]."""
        state = self.normalized_state(obs)
        prompts = prompts_of(obs)
        token_rows = self.tokenizer(self.texts(prompts, state), verbose=False)["input_ids"]
        for prompt, row in zip(prompts, token_rows, strict=True):
            require_length(prompt, len(row), self.config.prompt.max_tokens)
        require_vocabulary(token_rows, self.sizes.vocabulary_size)
        tokens, attention_mask = pad_rows(token_rows, self.device)
        return tokens, attention_mask, to_tensor(state.numpy(), self.device)

    def time_input(self, t: float) -> Tensor:
        """Return t in float64, in which upstream computes the time embedding's phases."""
        return torch.tensor(t, dtype=torch.float64)

    def fingerprint(self) -> dict[str, Any]:
        """Add the prompt's format to the shared fingerprint."""
        prompt_format = Serializer(self.STORED_CLASSES).fields_of(self.config.prompt)
        return {**super().fingerprint(), "prompt": prompt_format}

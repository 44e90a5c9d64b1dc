"""GR00T N1.7."""

import functools
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlatune.backends.placement import to_tensor
from vlatune.errors import InputError
from vlatune.flow.solvers import MAX_N
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.groot.network import GrootLayout
from vlatune.models.groot.qwen import patch_grid
from vlatune.models.transforms.images import resize_bytes
from vlatune.models.transforms.text import groot_text, pad_rows, require_length, require_vocabulary
from vlatune.models.vla.backend import Inputs, VlaBackend
from vlatune.models.vla.parts import patchify
from vlatune.models.vla.recipe import GrootProcessorConfig
from vlatune.spec import Array, Observation

MAX_TEXT_TOKENS = 512


class GrootBackend(VlaBackend):
    recipe: GrootProcessorConfig

    def __init__(
        self,
        recipe: GrootProcessorConfig,
        build: Callable[[], Any],
        sources: Sequence[CheckpointFolder],
    ) -> None:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
            Qwen2VLImageProcessorPil,
            smart_resize,
        )

        try:  # only for its settings
            settings = Qwen2VLImageProcessorPil.from_pretrained(recipe.tokenizer.path)
        except OSError:
            raise InputError(f"{recipe.tokenizer.name} has no preprocessor_config.json.") from None
        super().__init__(recipe, build, sources)
        self._token_side = self.network.sizes.patch * self.network.sizes.merge  # in pixels
        self._fit = functools.partial(
            smart_resize,
            factor=self._token_side,
            min_pixels=settings.size["shortest_edge"],
            max_pixels=settings.size["longest_edge"],
        )
        self._mean, self._std = (
            torch.tensor(values, device=self.device).view(-1, 1, 1) / settings.rescale_factor
            for values in (settings.image_mean, settings.image_std)
        )
        self._layout = functools.lru_cache(64)(self._lay_out)
        self._tokens = functools.lru_cache(1024)(self._tokenize)  # a prompt recurs at every replan

    def views(self, obs: Observation) -> Tensor:
        views = self.resized_frames(obs)
        views = [resize_bytes(view, self._fit(*view.shape[2:]), "bicubic") for view in views]
        if len({view.shape for view in views}) > 1:
            raise InputError("This checkpoint's cameras must all have the same aspect ratio.")
        return torch.stack(views, dim=1)

    def texts(self, prompts: Sequence[str], state: Tensor) -> list[str]:
        return [self._chat(prompt) for prompt in prompts]

    def pixels(self, views: Tensor) -> Tensor:
        """Normalised patches. The present frame stands in for any earlier ones."""
        sizes = self.network.sizes
        patches = patchify((views - self._mean) / self._std, sizes.patch, sizes.merge)
        return patches.repeat(1, self.recipe.frames, 1, 1) if self.recipe.frames > 1 else patches

    def text_inputs(self, views: Tensor, prompts: Sequence[str], state: Tensor) -> Inputs:
        sizes = self.network.sizes
        rows, columns = (length // self._token_side for length in views.shape[3:])
        texts = [self._tokens(prompt, rows * columns) for prompt in prompts]
        tokens, real = pad_rows(texts, self.device)
        # The images come before the prompt, so they lie at the same places in every row.
        image_at = np.flatnonzero(texts[0] == sizes.image_token).tobytes()
        layout = self._layout(image_at, tokens.shape[1], rows, columns)
        return (tokens, real, to_tensor(state.numpy(), self.device)), {"layout": layout}

    def clock(self, t: float) -> Tensor:
        """GR00T's own time runs from 0 to 1, in whole buckets."""
        # Rounding in 1 − t would sometimes land in the bucket below; the solver's fraction cannot.
        progress = float(Fraction(1 - t).limit_denominator(2 * MAX_N))
        return torch.tensor(float(int(progress * self.network.sizes.time_buckets)))

    def checkpoint_facts(self) -> dict[str, str]:
        facts = super().checkpoint_facts()
        if self.recipe.frames > 1:
            facts["history"] = (
                f"It was trained on {self.recipe.frames} frames of each camera. As in lerobot, "
                "the present frame stands in for the earlier ones."
            )
        return facts

    @property
    def _view_count(self) -> int:
        return len(self.spec.cameras) * self.recipe.frames

    def _lay_out(self, image_at: bytes, length: int, rows: int, columns: int) -> GrootLayout:
        sizes, is_image = self.network.sizes, np.zeros(length, bool)
        is_image[np.frombuffer(image_at, np.int64)] = True
        grid = patch_grid(
            self.network.patch_table, rows * sizes.merge, columns * sizes.merge, sizes
        )
        places = (
            _positions(is_image, rows, columns)[:, None],
            *map(np.flatnonzero, (is_image, ~is_image)),
        )
        return GrootLayout(grid, *(to_tensor(part, self.device) for part in places))

    def _chat(self, prompt: str) -> str:
        text = {"type": "text", "text": groot_text(prompt, self.recipe.formalise)}
        turn = {
            "role": "user",
            "content": [*[{"type": "image", "image": ""}] * self._view_count, text],
        }
        return self.tokenizer.apply_chat_template([turn], tokenize=False)

    def _tokenize(self, prompt: str, tokens_a_view: int) -> Array:
        row = self.tokenizer(self._chat(prompt), verbose=False)["input_ids"]
        require_length(prompt, len(row), MAX_TEXT_TOKENS)
        require_vocabulary([row], self.network.sizes.vocabulary)
        is_image = np.equal(row, self.network.sizes.image_token)
        if is_image.sum() != self._view_count:
            raise InputError(
                f"The prompt {prompt[:40]!r} comes to {is_image.sum()} image tokens for "
                f"{self._view_count} views. It names that token itself, or the tokenizer is not "
                "this backbone's."
            )
        return np.repeat(row, np.where(is_image, tokens_a_view, 1))


def _positions(is_image: Array, rows: int, columns: int) -> Array:
    """Qwen's (time, row, column) [3, L]. Text counts along all three; a view fans out."""
    positions = np.empty((3, len(is_image)), np.int64)
    view = np.indices((1, rows, columns)).reshape(3, -1)
    at = clock = 0
    while at < len(is_image):
        offsets, ticks = (view, max(rows, columns)) if is_image[at] else (np.zeros((3, 1)), 1)
        positions[:, at : at + offsets.shape[1]] = clock + offsets
        at, clock = at + offsets.shape[1], clock + ticks
    return positions

"""GR00T N1.7."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from vlatune.backends.vla import VlaBackend
from vlatune.checkpoints.folder import Folder
from vlatune.errors import InputError
from vlatune.layouts.recipe import GrootRecipe
from vlatune.networks.groot import GrootContext, GrootNetwork, GrootTokens
from vlatune.networks.parts import Loader
from vlatune.spec import Array, Observation
from vlatune.transforms.images import resize_bytes
from vlatune.transforms.text import groot_text, pad_rows, require_length, require_vocabulary

MAX_TEXT_TOKENS = 512


class GrootBackend(VlaBackend):
    recipe: GrootRecipe

    def __init__(self, recipe: GrootRecipe, loader: Loader, sources: Sequence[Folder]) -> None:
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import (
            Qwen2VLImageProcessorPil,
            smart_resize,
        )

        try:  # only for its settings
            settings = Qwen2VLImageProcessorPil.from_pretrained(recipe.tokenizer.path)
        except OSError:
            raise InputError(f"{recipe.tokenizer.name} has no preprocessor_config.json.") from None
        super().__init__(recipe, lambda: GrootNetwork(loader, recipe.shape), sources)
        backbone = self.network.backbone
        self._token_side = backbone.patch * backbone.merge  # in pixels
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
        self._patch_grid = functools.lru_cache(8)(backbone.patch_grid)
        self._tokens = functools.lru_cache(1024)(self._tokenize)  # a prompt recurs at every replan

    def views(self, obs: Observation) -> Tensor:
        views = [self.recipe.view(obs.images[name], self.device) for name in self.spec.cameras]
        views = [resize_bytes(view, self._fit(*view.shape[2:]), "bicubic") for view in views]
        if len({view.shape for view in views}) > 1:
            raise InputError("This checkpoint's cameras must all have the same aspect ratio.")
        return torch.stack(views, dim=1)

    def texts(self, prompts: Sequence[str], state: Tensor) -> list[str]:
        return [self._chat(prompt) for prompt in prompts]

    def encode_prefix(self, views: Tensor, prompts: Sequence[str], state: Tensor) -> GrootContext:
        backbone = self.network.backbone
        rows, columns = (length // self._token_side for length in views.shape[3:])
        tokens, real = pad_rows(
            [self._tokens(prompt, rows * columns) for prompt in prompts], self.device
        )
        # The images come before the prompt, so they lie at the same places in every row.
        is_image = np.zeros(tokens.shape[1], bool)
        is_image[
            np.flatnonzero(self._tokens(prompts[0], rows * columns) == backbone.image_token)
        ] = True
        places = (
            _positions(is_image, rows, columns)[:, None],
            *map(np.flatnonzero, (is_image, ~is_image)),
        )
        text = GrootTokens(
            tokens, real, *(torch.from_numpy(part).to(self.device) for part in places)
        )
        pixels = ((views - self._mean) / self._std).repeat(1, self.recipe.frames, 1, 1, 1)
        grid = self._patch_grid(rows * backbone.merge, columns * backbone.merge)
        return self.network.encode(pixels, grid, text, state.to(self.device))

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
        require_vocabulary([row], len(self.network.backbone.words))
        is_image = np.equal(row, self.network.backbone.image_token)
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

"""pi0 and pi0.5."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vlatune.backends.placement import to_tensor
from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.transforms.text import pad_rows, require_length, require_vocabulary
from vlatune.models.vla.backend import Inputs, VlaBackend
from vlatune.models.vla.recipe import PiProcessorConfig
from vlatune.spec import Observation


class PiBackend(VlaBackend):
    recipe: PiProcessorConfig

    def __init__(
        self,
        recipe: PiProcessorConfig,
        build: Callable[[], Any],
        sources: Sequence[CheckpointFolder],
    ) -> None:
        super().__init__(recipe, build, sources)
        if self.network.sizes.is_pi05 != (recipe.family == "pi0.5"):
            raise InputError(
                f"Its config says {recipe.family}, and its tensors are the other pi's."
            )
        if recipe.image_size != self.network.sizes.image_size:
            raise InputError(
                f"Its images are {recipe.image_size} pixels wide, and its vision tower takes "
                f"{self.network.sizes.image_size}."
            )

    def views(self, obs: Observation) -> Tensor:
        """Empty slots are left out: upstream masks them, and gives their tokens no positions."""
        return torch.stack(self.resized_frames(obs), dim=1).float()

    def texts(self, prompts: Sequence[str], state: Tensor) -> list[str]:
        return list(map(self.recipe.prompt.text, prompts, state.numpy()))

    def text_inputs(self, views: Tensor, prompts: Sequence[str], state: Tensor) -> Inputs:
        rows = self.tokenizer(self.texts(prompts, state), verbose=False)["input_ids"]
        for prompt, row in zip(prompts, rows, strict=True):
            require_length(prompt, len(row), self.recipe.prompt.max_tokens)
        require_vocabulary(rows, self.network.sizes.vocabulary)
        return (*pad_rows(rows, self.device), to_tensor(state.numpy(), self.device)), {}

    def clock(self, t: float) -> Tensor:
        return torch.tensor(t, dtype=torch.float64)

"""From instructions to the text, and then the tokens, that each model was trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlatune.backends.placement import to_tensor
from vlatune.errors import InputError, describe_error
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.spec import Array

BUCKET = 16  # token counts are rounded up to a multiple, so that few CUDA graphs are needed
MAX_CHARACTERS = 10_000
STATE_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]


def load_tokenizer(folder: CheckpointFolder) -> Any:
    from transformers import AutoTokenizer

    if not any(map(folder.has, ("tokenizer.json", "tokenizer_config.json"))):
        raise InputError(f"{folder.name} holds no tokenizer. Name one with `tokenizer` in a card.")
    try:
        return AutoTokenizer.from_pretrained(folder.path, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds
        raise InputError(
            f"Cannot load the tokenizer in {folder.name}: {describe_error(error)}"
        ) from error


def require_vocabulary(rows: Sequence[Sequence[int]], size: int) -> None:
    if (highest := max(max(row, default=0) for row in rows)) >= size:
        raise InputError(
            f"The tokenizer gave token {highest}, and the checkpoint has only {size}. "
            "Name the right one with `tokenizer` in a card."
        )


def require_length(prompt: str, count: int, limit: int, unit: str = "tokens") -> None:
    if count > limit:
        raise InputError(
            f"The prompt {prompt[:40]!r}… comes to {count:,} {unit}, over this model's limit of "
            f"{limit:,}. Shorten it."
        )


def pad_rows(rows: Sequence[Sequence[int] | Array], device: torch.device) -> tuple[Tensor, Tensor]:
    """Rows of unequal length as one tensor [B, L], padded on the right, and which are real."""
    lengths = np.array([len(row) for row in rows])
    real = np.arange(-(-max(lengths.max(), 1) // BUCKET) * BUCKET) < lengths[:, None]
    padded = np.zeros(real.shape, np.int64)
    padded[real] = np.concatenate(rows)
    return to_tensor(padded, device), to_tensor(real, device)


@dataclass(frozen=True)
class PiPrompt:
    max_tokens: int
    state_numbers: int = 0  # pi0.5 writes the state into its prompt, padded with zeros to this
    tidy: bool = False  # no underscores or line breaks, as openpi has it
    newline: bool = False

    def text(self, instruction: str, state: Array) -> str:
        """`state` [D] is normalised."""
        if self.tidy or self.state_numbers:
            instruction = instruction.strip().replace("_", " ").replace("\n", " ")
        if self.state_numbers:
            padded = np.pad(state, (0, self.state_numbers - len(state)))
            bins = np.searchsorted(STATE_BIN_EDGES, padded, side="right") - 1
            return f"Task: {instruction}, State: {' '.join(map(str, bins))};\nAction: "
        return instruction.removesuffix("\n") + "\n" if self.newline else instruction


def groot_text(instruction: str, formalise: bool) -> str:
    default = "Perform the task."
    text = instruction or default
    if formalise:
        text = "".join(c for c in text.lower() if c.isalnum() or c.isspace() or c == "_")
    return text or default

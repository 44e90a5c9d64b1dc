"""Turns an instruction into the prompt text that a model was trained on, and checks its tokens.

A card is the user's TOML file about a model. B is the batch size, and D the size of the state.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vlatune.arrays import Array
from vlatune.backends.placement import to_tensor
from vlatune.errors import InputError, describe_error
from vlatune.models.checkpoints.folder import SENTENCEPIECE_FILE, CheckpointFolder

# Prompts are padded to a multiple of this many tokens, since each length needs its own CUDA graph.
PAD_TO_MULTIPLE = 16
MAX_CHARACTERS = 10_000  # per instruction
STATE_BIN_EDGES = np.linspace(-1, 1, 257)[:-1]  # the lower edges of pi0.5's 256 state bins
GROOT_DEFAULT_INSTRUCTION = "Perform the task."


def load_tokenizer(folder: CheckpointFolder) -> Any:
    """Load the Hugging Face tokenizer in `folder`, without running any code from it."""
    from transformers import AutoTokenizer

    if not folder.has("tokenizer.json") and not folder.has("tokenizer_config.json"):
        raise InputError(
            f"{folder.name} holds no tokenizer. Name one with `tokenizer` in a card: a folder with "
            f"tokenizer.json or, for pi0 and pi0.5, openpi's {SENTENCEPIECE_FILE}."
        )
    try:
        return AutoTokenizer.from_pretrained(folder.path, trust_remote_code=False)
    except Exception as error:  # transformers raises many kinds
        raise InputError(
            f"Cannot load the tokenizer in {folder.name}: {describe_error(error)}"
        ) from error


def require_vocabulary(rows: Sequence[Sequence[int]], size: int) -> None:
    """Refuse token ids that lie outside the model's vocabulary of `size` tokens."""
    highest_id = max(max(row, default=0) for row in rows)
    if highest_id >= size:
        raise InputError(
            f"The tokenizer gave token {highest_id}, and the checkpoint has only {size}. "
            "Name the right one with `tokenizer` in a card."
        )


def require_length(prompt: str, count: int, limit: int, unit: str = "tokens") -> None:
    """Refuse a prompt whose length, `count`, is over `limit`. Both are measured in `unit`."""
    if count > limit:
        raise InputError(
            f"The prompt {prompt[:40]!r}… comes to {count:,} {unit}, over this model's limit of "
            f"{limit:,}. Shorten it."
        )


def pad_rows(rows: Sequence[Sequence[int] | Array], device: torch.device) -> tuple[Tensor, Tensor]:
    """Pad B rows of token ids on the right to one length L.

    Return the ids [B, L] and the attention mask [B, L], which is false for the padding.
    """
    lengths = np.array([len(row) for row in rows])
    longest = max(lengths.max(), 1)
    padded_length = math.ceil(longest / PAD_TO_MULTIPLE) * PAD_TO_MULTIPLE
    attention_mask = np.arange(padded_length) < lengths[:, None]
    input_ids = np.zeros(attention_mask.shape, np.int64)
    input_ids[attention_mask] = np.concatenate(rows)
    return to_tensor(input_ids, device), to_tensor(attention_mask, device)


@dataclass(frozen=True)
class PiPrompt:
    """The prompt format of a pi0 or pi0.5 checkpoint."""

    max_tokens: int
    state_numbers: int = 0  # the state dimensions that pi0.5 writes into its prompt; 0 for none
    tidy: bool = False  # replace underscores and line breaks with spaces, as openpi does
    newline: bool = False  # end the prompt with a line break

    def text(self, instruction: str, state: Array) -> str:
        """Return the prompt for an instruction and a normalized state [D]."""
        if self.tidy or self.state_numbers:
            instruction = instruction.strip().replace("_", " ").replace("\n", " ")
        if self.state_numbers:
            padded_state = np.pad(state, (0, self.state_numbers - len(state)))
            bins = np.searchsorted(STATE_BIN_EDGES, padded_state, side="right") - 1
            state_text = " ".join(map(str, bins))
            return f"Task: {instruction}, State: {state_text};\nAction: "
        if self.newline:
            return instruction.removesuffix("\n") + "\n"
        return instruction


def groot_text(instruction: str, formalize: bool) -> str:
    """Return GR00T's prompt. `formalize` lowercases it and removes its punctuation."""
    text = instruction or GROOT_DEFAULT_INSTRUCTION
    if formalize:
        text = "".join(c for c in text.lower() if c.isalnum() or c.isspace() or c == "_")
    return text or GROOT_DEFAULT_INSTRUCTION

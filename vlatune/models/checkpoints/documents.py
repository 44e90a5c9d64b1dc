"""A checkpoint's JSON, which says by itself what it lacks.

The code that reads a layout therefore catches nothing, and its own faults are never blamed on a
user's files.
"""

import json
from pathlib import Path
from typing import Any

from vlatune.errors import InputError

RESTORE = "Restore the file, or save the checkpoint again."
TABLES = """config embodiment_mapping input_features modality_config modality_configs norm_map
    norm_stats output_features processor_kwargs raw_stats recipe sizes spec weight_map"""
LISTS = "delta_indices image_target_size modality_keys shape steps"
WHOLE_NUMBERS = """chunk_size max_length max_state_dim n_action_steps num_inference_steps
    valid_action_horizon"""
NUMBERS = "lora_alpha max_period min_period"
TEXTS = "base_model_path embodiment_tag model_name tokenizer_name"
# What a key that a layout requires must hold, and the words for that.
KINDS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(TABLES.split(), (dict, "a table")),
    **dict.fromkeys(LISTS.split(), (list | tuple, "a list")),
    **dict.fromkeys(WHOLE_NUMBERS.split(), (int, "a whole number")),
    **dict.fromkeys(NUMBERS.split(), (int | float, "a number")),
    **dict.fromkeys(TEXTS.split(), (str, "text")),
}


class Document(dict[str, Any]):
    """A JSON object. `document[key]` is for what must be there, and `get` for the rest."""

    file = ""

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise InputError(f"{self.file} lacks the key {key!r}. {RESTORE}")
        value = super().__getitem__(key)
        kind, words = KINDS.get(key, (object, ""))
        if not isinstance(value, kind):
            raise InputError(f"{self.file} has {value!r:.40} as {key}, not {words}. {RESTORE}")
        return value


def read_document(path: Path) -> Document:
    def labelled(fields: dict[str, Any]) -> Document:
        document = Document(fields)
        document.file = str(path)
        return document

    try:
        document = json.loads(path.read_bytes(), object_hook=labelled)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore the file.") from None
    if not isinstance(document, Document):
        raise InputError(f"Cannot read {path}: it holds no JSON object. Restore the file.")
    return document

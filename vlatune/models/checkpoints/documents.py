"""Reads a checkpoint's JSON files into dicts that report missing or mistyped keys to the user.

Code that reads a checkpoint therefore never catches KeyError or TypeError, so a bug in that code is
never blamed on the user's files.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from vlatune.errors import InputError

RESTORE_ADVICE = "Restore the file, or save the checkpoint again."


class ExpectedType(NamedTuple):
    """The type that a key's value must have, and how an error message describes that type."""

    python_type: Any
    description: str


TABLE = ExpectedType(dict, "a table")
LIST = ExpectedType(list | tuple, "a list")
INTEGER = ExpectedType(int, "a whole number")
NUMBER = ExpectedType(int | float, "a number")
TEXT = ExpectedType(str, "text")

# The types of the keys that checkpoint readers require, at any depth of any file.
EXPECTED_TYPES = {
    "config": TABLE,
    "embodiment_mapping": TABLE,
    "input_features": TABLE,
    "modality_config": TABLE,
    "modality_configs": TABLE,
    "norm_map": TABLE,
    "norm_stats": TABLE,
    "output_features": TABLE,
    "processor_kwargs": TABLE,
    "raw_stats": TABLE,
    "recipe": TABLE,
    "sizes": TABLE,
    "spec": TABLE,
    "weight_map": TABLE,
    "delta_indices": LIST,
    "image_target_size": LIST,
    "modality_keys": LIST,
    "shape": LIST,
    "steps": LIST,
    "chunk_size": INTEGER,
    "max_length": INTEGER,
    "max_state_dim": INTEGER,
    "n_action_steps": INTEGER,
    "num_inference_steps": INTEGER,
    "valid_action_horizon": INTEGER,
    "lora_alpha": NUMBER,
    "max_period": NUMBER,
    "min_period": NUMBER,
    "base_model_path": TEXT,
    "embodiment_tag": TEXT,
    "model_name": TEXT,
    "tokenizer_name": TEXT,
}


class Document(dict[str, Any]):
    """A JSON object that knows which file it came from.

    Use `document[key]` for a required key: it raises an InputError if the key is missing or has
    the wrong type. Use `document.get(key)` for an optional one.
    """

    file = ""

    def __getitem__(self, key: str) -> Any:
        if key not in self:
            raise InputError(f"{self.file} lacks the key {key!r}. {RESTORE_ADVICE}")
        value = super().__getitem__(key)
        expected = EXPECTED_TYPES.get(key)
        if expected and not isinstance(value, expected.python_type):
            raise InputError(
                f"{self.file} has {value!r:.40} as {key}, not {expected.description}. "
                f"{RESTORE_ADVICE}"
            )
        return value


def read_document(path: Path) -> Document:
    """Read a JSON file, making every object in it a `Document`."""

    def to_document(fields: dict[str, Any]) -> Document:
        document = Document(fields)
        document.file = str(path)
        return document

    try:
        document = json.loads(path.read_bytes(), object_hook=to_document)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}. Restore the file.") from None
    if not isinstance(document, Document):
        raise InputError(f"Cannot read {path}: it holds no JSON object. Restore the file.")
    return document

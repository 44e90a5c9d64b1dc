"""Write a processor's config to the export.json of an ONNX export, and read it back.

Each class is stored under a fixed tag, with fixed keys. Tags and keys are a file format and never
change, while the classes and attributes that they map to may be renamed freely.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.transforms.actions import AddState, ComposePose, ConvertGripper, LiberoGripper
from vlatune.models.transforms.images import CenterCrop, Letterbox
from vlatune.models.transforms.normalization import Normalizer
from vlatune.spec import ModalityGroups

TAG_KEY = "$"
TOKENIZER_FOLDER = "tokenizer"


class Filler(NamedTuple):
    """The value of a key that the format has and the class lacks. Reading ignores it."""

    value: Any


class Omissible(NamedTuple):
    """A key that was added to the format. It is written only if its value is not the default."""

    attribute: str
    default: Any


class StoredClass(NamedTuple):
    """How one class appears in export.json."""

    tag: str
    cls: type
    # Each key's attribute, which is also an __init__ argument.
    keys: Mapping[str, str | Filler | Omissible]

    def fields_of(self, instance: Any) -> dict[str, Any]:
        """Return the instance's values by their stored keys."""
        fields = {}
        for key, source in self.keys.items():
            if isinstance(source, Filler):
                fields[key] = source.value
            elif isinstance(source, str):
                fields[key] = getattr(instance, source)
            elif getattr(instance, source.attribute) != source.default:
                fields[key] = getattr(instance, source.attribute)
        return fields


def same_names(*keys: str) -> dict[str, str]:
    """Return a key table for keys that are spelled like their attributes."""
    return {key: key for key in keys}


# The keys of `ProcessorConfig`. A family's table starts with these.
PROCESSOR_CONFIG_KEYS: dict[str, str | Omissible] = {
    "family": "family",
    "layout": "layout",
    "knobs": "defaults",
    "cameras": "cameras",
    "view": "resize",
    "state": "state_normalizer",
    "actions": "action_normalizer",
    "action_steps": "action_transforms",
    "gripper": "gripper",
    "tokenizer": "tokenizer_folder",
    "groups": "groups",
    "trained_by": Omissible("trained_by", ""),
    "corrections": Omissible("corrections", {}),
    "non_square_corrections": Omissible("non_square_corrections", {}),
}
# The classes that any family may use. A family lists its own in `Processor.STORED_CLASSES`.
SHARED_CLASSES = (
    StoredClass("Groups", ModalityGroups, same_names("state", "action", "has_libero_gripper")),
    StoredClass(
        "Letterbox", Letterbox, {**same_names("side", "antialias"), "fill": Omissible("fill", 0.0)}
    ),
    StoredClass(
        "CentreCrop", CenterCrop, same_names("target", "edge", "fraction", "letterbox", "by_area")
    ),
    StoredClass("Scaling", Normalizer, same_names("mode", "offset", "unit", "shift", "clip")),
    StoredClass("AddState", AddState, same_names("actions", "states", "state_dim")),
    StoredClass("ComposePose", ComposePose, same_names("action_at", "state_at")),
    StoredClass("LiberoGripper", LiberoGripper, same_names("index")),
    StoredClass("ConvertGripper", ConvertGripper, same_names("indices", "model", "robot")),
)


class Serializer:
    """Converts between plain JSON data and the shared classes plus those of one family."""

    def __init__(self, family_classes: Sequence[StoredClass]) -> None:
        classes = [*SHARED_CLASSES, *family_classes]
        self._by_type = {stored.cls: stored for stored in classes}
        self._by_tag = {stored.tag: stored for stored in classes}

    def fields_of(self, instance: Any) -> dict[str, Any]:
        """Return the values of a stored class's instance by their keys, without converting them."""
        return self._by_type[type(instance)].fields_of(instance)

    def to_plain(self, value: Any) -> Any:
        """Return `value` as data that `json.dumps` takes."""
        if type(value) in self._by_type:
            stored = self._by_type[type(value)]
            return {TAG_KEY: stored.tag, **self.to_plain(stored.fields_of(value))}
        if isinstance(value, Tensor):
            values = value.tolist()
            return {TAG_KEY: "Tensor", "values": values} if value.is_floating_point() else values
        if isinstance(value, Mapping):
            return {key: self.to_plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.to_plain(item) for item in value]
        if isinstance(value, CheckpointFolder):
            return {TAG_KEY: "Tokenizer"}
        return value

    def from_plain(self, value: Any, folder: CheckpointFolder) -> Any:
        """Undo `to_plain` for data from the export in `folder`. Lists come back as tuples."""
        if isinstance(value, list):
            return tuple(self.from_plain(item, folder) for item in value)
        if not isinstance(value, dict):
            return value
        fields = {key: self.from_plain(item, folder) for key, item in value.items()}
        tag = fields.pop(TAG_KEY, None)
        if tag is None:
            return fields
        if tag == "Tensor":
            return torch.tensor(value["values"], dtype=torch.float32)
        if tag == "Tokenizer":
            return CheckpointFolder(str(folder.path / TOKENIZER_FOLDER))
        return self._construct(str(tag), fields, folder)

    def _construct(self, tag: str, fields: dict[str, Any], folder: CheckpointFolder) -> Any:
        """Build the class that `tag` names from its stored fields."""
        damaged = f"{folder.name} is a damaged export"
        if tag not in self._by_tag:
            raise InputError(f"{damaged}: the tag {tag!r:.40} is unknown. Export again.")
        stored = self._by_tag[tag]
        for key in fields:
            if key not in stored.keys:
                raise InputError(f"{damaged}: its {tag} has the unknown key {key!r}. Export again.")
        arguments = {
            source if isinstance(source, str) else source.attribute: fields[key]
            for key, source in stored.keys.items()
            if key in fields and not isinstance(source, Filler)
        }
        try:
            inspect.signature(stored.cls).bind(**arguments)
        except TypeError:
            missing = ", ".join(
                key
                for key, source in stored.keys.items()
                if key not in fields and not isinstance(source, Omissible)
            )
            raise InputError(f"{damaged}: its {tag} is missing {missing}. Export again.") from None
        return stored.cls(**arguments)

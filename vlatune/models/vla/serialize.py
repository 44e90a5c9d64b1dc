"""A recipe as JSON. The names of these classes and their arguments are an export's format."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.groot.network import GrootShape
from vlatune.models.transforms.actions import AddState, ComposePose, LiberoGripper
from vlatune.models.transforms.images import CenterCrop, Letterbox
from vlatune.models.transforms.normalization import Normalizer
from vlatune.models.transforms.text import PiPrompt
from vlatune.models.vla.parts import NetworkSizes
from vlatune.models.vla.recipe import GrootProcessorConfig, PiProcessorConfig
from vlatune.spec import ModalityGroups

KIND, TOKENIZER = "$", "tokenizer"
# Each class has a fixed tag in export.json, so a class may be renamed and a tag may not.
PARTS: dict[str, type] = {
    "PiRecipe": PiProcessorConfig,
    "GrootRecipe": GrootProcessorConfig,
    "Sizes": NetworkSizes,
    "Groups": ModalityGroups,
    "Letterbox": Letterbox,
    "CentreCrop": CenterCrop,
    "PiPrompt": PiPrompt,
    "Scaling": Normalizer,
    "AddState": AddState,
    "ComposePose": ComposePose,
    "LiberoGripper": LiberoGripper,
}
TAGS = {part: tag for tag, part in PARTS.items()}


def to_plain(value: Any) -> Any:
    if type(value) in TAGS:
        names = inspect.signature(type(value)).parameters
        return {KIND: TAGS[type(value)]} | {n: to_plain(getattr(value, n)) for n in names}
    if isinstance(value, Tensor):
        values = value.tolist()
        return {KIND: "Tensor", "values": values} if value.is_floating_point() else values
    if isinstance(value, Mapping):
        return {key: to_plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_plain, value))
    if isinstance(value, CheckpointFolder):
        return {KIND: "Tokenizer"}
    return None if isinstance(value, GrootShape) else value  # that is in the graphs


def from_plain(value: Any, folder: CheckpointFolder) -> Any:
    if isinstance(value, list):
        return tuple(from_plain(part, folder) for part in value)
    if not isinstance(value, dict):
        return value
    fields = {key: from_plain(part, folder) for key, part in value.items()}
    damaged = f"{folder.name} is a damaged export"
    match fields.pop(KIND, None):
        case None:
            return fields
        case "Tensor":
            return torch.tensor(value["values"], dtype=torch.float32)
        case "Tokenizer":
            return CheckpointFolder(str(folder.path / TOKENIZER))
        case kind if str(kind) not in PARTS:
            raise InputError(f"{damaged}: {kind!r:.40} is no part of a recipe. Export again.")
        case kind:
            try:
                inspect.signature(PARTS[kind]).bind(**fields)
            except TypeError as error:
                raise InputError(f"{damaged}: in its {kind}, {error}. Export again.") from None
            return PARTS[kind](**fields)

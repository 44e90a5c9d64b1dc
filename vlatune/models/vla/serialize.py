"""A recipe as JSON. The names of these classes and their arguments are an export's format."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import Folder
from vlatune.models.groot.network import GrootShape
from vlatune.models.transforms.actions import AddState, ComposePose, LiberoGripper
from vlatune.models.transforms.images import CentreCrop, Letterbox
from vlatune.models.transforms.normalization import Scaling
from vlatune.models.transforms.text import PiPrompt
from vlatune.models.vla.parts import Sizes
from vlatune.models.vla.recipe import GrootRecipe, PiRecipe
from vlatune.spec import Groups

KIND, TOKENIZER = "$", "tokenizer"
RECIPES = (PiRecipe, GrootRecipe, Sizes, Groups)
STEPS = (Letterbox, CentreCrop, PiPrompt, Scaling, AddState, ComposePose, LiberoGripper)
PARTS = {part.__name__: part for part in (*RECIPES, *STEPS)}


def to_plain(value: Any) -> Any:
    if type(value) in PARTS.values():
        names = inspect.signature(type(value)).parameters
        return {KIND: type(value).__name__} | {n: to_plain(getattr(value, n)) for n in names}
    if isinstance(value, Tensor):
        values = value.tolist()
        return {KIND: "Tensor", "values": values} if value.is_floating_point() else values
    if isinstance(value, Mapping):
        return {key: to_plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(to_plain, value))
    if isinstance(value, Folder):
        return {KIND: "Tokenizer"}
    return None if isinstance(value, GrootShape) else value  # that is in the graphs


def from_plain(value: Any, folder: Folder) -> Any:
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
            return Folder(str(folder.path / TOKENIZER))
        case kind if str(kind) not in PARTS:
            raise InputError(f"{damaged}: {kind!r:.40} is no part of a recipe. Export again.")
        case kind:
            try:
                inspect.signature(PARTS[kind]).bind(**fields)
            except TypeError as error:
                raise InputError(f"{damaged}: in its {kind}, {error}. Export again.") from None
            return PARTS[kind](**fields)

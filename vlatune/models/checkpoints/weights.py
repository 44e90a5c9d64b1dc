"""A checkpoint's tensors, read one at a time and only when a network asks for them."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import safetensors
from torch import Tensor

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
WRAPPERS = re.compile(r"^(base_model\.model\.)?(model\.|_groot_model\.)?")  # peft's and lerobot's
OLD_SIGLIP = "vision_tower.vision_model."  # newer transformers save these under `vision_tower.`


def open_tensors(path: Path) -> Any:
    try:
        return safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}. Copy or download it again.") from None


class Weights:
    def __init__(self, source: str, files: Iterable[Path]) -> None:
        self.source = source
        self._places: dict[str, tuple[Path, str, tuple[int, ...]]] = {}
        for path in files:
            file = open_tensors(path)
            for key in file.keys():  # noqa: SIM118  not a dict
                name = WRAPPERS.sub("", key).replace(OLD_SIGLIP, "vision_tower.")
                self._places[name] = (path, key, tuple(file.get_slice(key).get_shape()))
        self._unread = set(self._places)

    @staticmethod
    def files_in(folder: CheckpointFolder) -> list[Path]:
        is_sharded = folder.has(INDEX) and not folder.has(SINGLE)
        names = sorted(set(folder.json(INDEX)["weight_map"].values())) if is_sharded else [SINGLE]
        return [folder.file(name) for name in names]

    def __contains__(self, name: str) -> bool:
        return name in self._places

    @property
    def names(self) -> list[str]:
        return list(self._places)

    def tied(self, name: str, twin: str) -> str:
        """`name`, unless the tensor was saved only under the name of the `twin` it is tied to."""
        return twin if name not in self and twin in self else name

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self._places:
            raise InputError(
                f"{self.source} lacks the tensor {name}. The checkpoint is incomplete."
            )
        return self._places[name][2]

    def count(self, prefix: str) -> int:
        """How many numbered layers there are under `prefix`, by the highest number."""
        numbers = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", name) for name in self._places)
        return max((int(number[1]) + 1 for number in numbers if number), default=1)

    def read(self, name: str, *shape: int) -> Tensor:
        """A view of the file. Copy what is kept: a training run may save over the file."""
        if (found := self.shape(name)) != shape:
            raise InputError(
                f"{self.source}: the tensor {name} has the shape {list(found)}, and the rest of "
                f"the checkpoint calls for {list(shape)}."
            )
        self._unread.discard(name)
        path, key, _ = self._places[name]
        # Mapped anew for each tensor, so that its pages stop counting as memory once it is dropped.
        return open_tensors(path).get_tensor(key)

    def finish(self, unused: str = "(?!)") -> int:
        """Refuse an unread tensor that the pattern `unused` does not match; count those it does."""
        if strays := sorted(name for name in self._unread if not re.search(unused, name)):
            raise InputError(
                f"{self.source} has {len(strays)} tensors that this model has no place for, such "
                f"as {strays[0]}. It is a variant that vlatune cannot run faithfully."
            )
        return len(self._unread)

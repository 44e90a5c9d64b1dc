"""Reads a checkpoint's safetensors files, one tensor at a time as a network asks for it."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
from torch import Tensor

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder

WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX_FILE = "model.safetensors.index.json"
# The prefixes that peft's and lerobot's wrapper modules add to each tensor's name.
WRAPPER_PREFIXES = re.compile(r"^(base_model\.model\.)?(model\.|_groot_model\.)?")
# torch.compile adds a part to the names inside whichever module it wraps, and DDP adds another.
TRAINING_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|module)\.")
OLD_SIGLIP_PREFIX = "vision_tower.vision_model."  # from older versions of transformers
SIGLIP_PREFIX = "vision_tower."
MATCH_NOTHING = "(?!)"  # a regular expression that matches no string


def open_tensors(path: Path) -> Any:
    """Open a safetensors file, or raise an InputError if it is missing or damaged."""
    try:
        return safetensors.safe_open(path, "pt")
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"Cannot read {path}: {error}. Copy or download it again.") from None


def _without_wrappers(key: str) -> str:
    """Return a tensor's name as the bare model has it, whatever wrapped the model in training."""
    name = WRAPPER_PREFIXES.sub("", TRAINING_WRAPPERS.sub("", key))
    return name.replace(OLD_SIGLIP_PREFIX, SIGLIP_PREFIX)


class StoredTensor(NamedTuple):
    """Where a tensor is stored, and its shape."""

    path: Path
    key: str  # the tensor's name in that file, with any wrapper prefixes
    shape: tuple[int, ...]


class Weights:
    """A checkpoint's tensors by name, without wrapper prefixes. Tracks which have been read.

    `source` names the checkpoint in error messages.
    """

    def __init__(self, source: str, files: Iterable[Path]) -> None:
        self.source = source
        self._tensors: dict[str, StoredTensor] = {}
        for path in files:
            file = open_tensors(path)
            for key in file.keys():  # noqa: SIM118  not a dict
                name = _without_wrappers(key)
                if name in self._tensors and self._tensors[name].key != key:
                    raise InputError(
                        f"{source} holds one tensor twice, as {self._tensors[name].key} and as "
                        f"{key}. Save the checkpoint again."
                    )
                shape = tuple(file.get_slice(key).get_shape())
                self._tensors[name] = StoredTensor(path, key, shape)
        self._unread = set(self._tensors)

    @staticmethod
    def files_in(folder: CheckpointFolder) -> list[Path]:
        """Return the paths of a checkpoint's weights: a single file, or all of its shards."""
        if folder.has(WEIGHTS_FILE) or not folder.has(SHARD_INDEX_FILE):
            return [folder.file(WEIGHTS_FILE)]
        shard_by_tensor = folder.json(SHARD_INDEX_FILE)["weight_map"]
        return [folder.file(shard) for shard in sorted(set(shard_by_tensor.values()))]

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    @property
    def names(self) -> list[str]:
        """The names of all the tensors."""
        return list(self._tensors)

    def tied(self, name: str, tied_name: str) -> str:
        """Return whichever name a tied weight was saved under, preferring `name`."""
        if name not in self and tied_name in self:
            return tied_name
        return name

    def shape(self, name: str) -> tuple[int, ...]:
        """Return a tensor's shape without reading it. A missing tensor is an InputError."""
        if name not in self._tensors:
            raise InputError(
                f"{self.source} lacks the tensor {name}. The checkpoint is incomplete."
            )
        return self._tensors[name].shape

    def count(self, prefix: str) -> int:
        """Return the number of layers named prefix.0, prefix.1 and so on.

        The count follows the highest index and is at least 1, so that a missing layer is reported
        when it is read, and is not silently skipped.
        """
        matches = (re.match(rf"{re.escape(prefix)}\.(\d+)\.", name) for name in self._tensors)
        highest_index = max((int(match[1]) for match in matches if match), default=0)
        return highest_index + 1

    def layer_names(self, prefix: str) -> list[str]:
        """Return the names of the numbered layers under `prefix`: prefix.0, prefix.1 and so on."""
        return [f"{prefix}.{index}" for index in range(self.count(prefix))]

    def read(self, name: str, *shape: int) -> Tensor:
        """Return a tensor, which must have this shape, as a memory-mapped view of its file.

        Copy the tensor if you keep it, because a training run may overwrite the file.
        """
        stored_shape = self.shape(name)
        if stored_shape != shape:
            raise InputError(
                f"{self.source}: the tensor {name} has the shape {list(stored_shape)}, but the "
                f"rest of the checkpoint calls for {list(shape)}."
            )
        self._unread.discard(name)
        stored = self._tensors[name]
        # Map the file again for each tensor, so that its pages are released along with the tensor.
        return open_tensors(stored.path).get_tensor(stored.key)

    def check_all_read(self, unused: str = MATCH_NOTHING) -> int:
        """Check that the network has read every tensor that matters. Return how many it skipped.

        `unused` is a regular expression for the names of the tensors that may be skipped.
        """
        unexpected = sorted(name for name in self._unread if not re.search(unused, name))
        if unexpected:
            raise InputError(
                f"{self.source} has {len(unexpected)} tensors that this model has no place for, "
                f"such as {unexpected[0]}. The checkpoint is a variant that vlatune cannot run "
                "faithfully."
            )
        return len(self._unread)

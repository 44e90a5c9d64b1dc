"""Reads `meta/modality.json`, in which a GR00T data set names the parts of its data.

The file splits the state and the action into named *groups*, such as "left_arm", and gives each
camera a name. A checkpoint takes some of those groups, in an order of its own.
"""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vlatune.arrays import Array
from vlatune.errors import InputError

MODALITY_FILE = "meta/modality.json"
DEFAULT_COLUMNS = {"state": "observation.state", "action": "action"}


class Modality:
    """The groups and the camera names of one data set.

    `read_column` returns a column of the data set by its name, as [steps, size].
    """

    def __init__(self, folder: Path, read_column: Callable[[str], Array]) -> None:
        try:
            content = json.loads((folder / MODALITY_FILE).read_bytes())
            self._groups = {kind: _section(content, kind) for kind in DEFAULT_COLUMNS}
            videos = _section(content, "video")
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise InputError(
                f"{MODALITY_FILE} cannot be read ({error}). Correct it, or remove it."
            ) from None
        self._read_column = read_column
        # The feature of meta/info.json that holds each camera's frames, by the camera's name.
        self.camera_features: dict[str, str] = {
            name: entry.get("original_key") or f"observation.images.{name}"
            for name, entry in videos.items()
        }

    def join(self, kind: str, sizes: Mapping[str, int]) -> Array:
        """Return the "state" or the "action" [steps, size] made of these groups, in this order.

        `sizes` gives the size that the policy expects of each group.
        """
        missing = [name for name in sizes if name not in self._groups[kind]]
        if missing:
            raise InputError(
                f"The policy's {kind} has the groups {', '.join(sizes)}, and the data's "
                f"{MODALITY_FILE} lacks {', '.join(missing)}: it has "
                f"{', '.join(self._groups[kind]) or 'none'}. Use data from the policy's robot, or "
                "give the groups in that file the policy's names."
            )
        parts = []
        for name, size in sizes.items():
            part = self._read_group(kind, name)
            if part.shape[1] != size:
                raise InputError(
                    f"The {kind} group {name!r} has size {size} in the policy, and "
                    f"{part.shape[1]} in the data's {MODALITY_FILE}. Use data from the policy's "
                    "robot, or correct that file."
                )
            parts.append(part)
        return np.concatenate(parts, axis=1)

    def _read_group(self, kind: str, name: str) -> Array:
        """Return one group's values [steps, size], from the column or columns that it names."""
        entry = self._groups[kind][name]
        columns = entry.get("original_keys") or [entry.get("original_key") or DEFAULT_COLUMNS[kind]]
        values = np.concatenate([self._read_column(column) for column in columns], axis=1)
        width = values.shape[1]
        start = entry.get("start", 0)
        end = entry.get("end", width)
        if not (isinstance(start, int) and isinstance(end, int) and 0 <= start < end <= width):
            raise InputError(
                f"{MODALITY_FILE} puts the {kind} group {name!r} from {start!r} to {end!r}, and "
                f"{' + '.join(columns)} has {width} numbers. Correct that file."
            )
        return values[:, start:end]


def _section(content: Any, name: str) -> dict[str, dict[str, Any]]:
    """Return the entries of one section of the file, by their names."""
    return {key: dict(entry) for key, entry in content.get(name, {}).items()}

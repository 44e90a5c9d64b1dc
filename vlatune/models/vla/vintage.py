"""A checkpoint's vintage: the releases of lerobot that may have saved it.

lerobot's preprocessing has changed between releases, and a checkpoint states no version. So the
vintage is inferred from the keys that its files have and lack.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from packaging.version import Version

from vlatune.models.checkpoints.documents import read_document
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.vla.lerobot import PREPROCESSOR_FILE

TRAINING_FILE = "train_config.json"

# lerobot writes every key that it has, so a key is present if and only if the release that saved
# the file was at least the one given here.
RELEASE_BY_CONFIG_KEY = {"use_peft": "0.4.3", "pretrained_revision": "0.6.0"}
RELEASE_BY_TRAINING_KEY = {"cudnn_deterministic": "0.5.0"}
FIRST_RELEASE_WITH_PROCESSORS = "0.4.0"


class Vintage(NamedTuple):
    """The range of lerobot releases that may have saved a checkpoint, which states no version."""

    at_least: Version | None = None
    before: Version | None = None

    def is_before(self, release: str) -> bool | None:
        """Return whether the checkpoint predates `release`, or None if its files cannot tell."""
        if self.at_least and self.at_least >= Version(release):
            return False
        if self.before and self.before <= Version(release):
            return True
        return None

    def __str__(self) -> str:
        if self.at_least and self.before:
            return f"a lerobot from {self.at_least} on, and before {self.before}"
        if self.at_least:
            return f"lerobot {self.at_least} or later"
        return f"a lerobot before {self.before}"


def read_vintage(
    folder: CheckpointFolder,
    config: Mapping[str, Any],
    release_by_key: Mapping[str, str] | None = None,
) -> Vintage:
    """Work out which releases of lerobot may have saved the checkpoint.

    `config` is its config.json. `release_by_key` gives the release that added each of some keys
    that only this family's config has.
    """
    if "pretrained_path" not in config and not folder.has(PREPROCESSOR_FILE):
        return Vintage(before=Version(FIRST_RELEASE_WITH_PROCESSORS))
    markers = {**RELEASE_BY_CONFIG_KEY, **(release_by_key or {})}
    vintage = _narrowed(Vintage(), config, markers)
    is_undecided = any(
        vintage.is_before(release) is None for release in RELEASE_BY_TRAINING_KEY.values()
    )
    if is_undecided and folder.has(TRAINING_FILE):
        # `folder.json` would add the file to the checkpoint hash, which has never covered it.
        training_config = read_document(folder.path / TRAINING_FILE)
        vintage = _narrowed(vintage, training_config, RELEASE_BY_TRAINING_KEY)
    return vintage


def _narrowed(
    vintage: Vintage, document: Mapping[str, Any], release_by_key: Mapping[str, str]
) -> Vintage:
    """Narrow a vintage by the keys that a file has and lacks. A key that is present counts more."""
    reached = [Version(release) for key, release in release_by_key.items() if key in document]
    if vintage.at_least:
        reached.append(vintage.at_least)
    at_least = max(reached, default=None)
    bounds = [Version(release) for release in release_by_key.values()]
    if vintage.before:
        bounds.append(vintage.before)
    not_reached = [release for release in bounds if at_least is None or release > at_least]
    return Vintage(at_least, min(not_reached, default=None))

"""A checkpoint's files, in a local folder or on the Hugging Face hub."""

import contextlib
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlatune.errors import InputError
from vlatune.models.checkpoints.documents import read_document

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.-]*)*)/?")  # owner/name, then a subfolder
# Fetched at once, so that a checkpoint which cannot run is refused before its weights download.
SMALL_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model", "params/_METADATA")


def is_hub_id(name: str, here: Path = Path()) -> bool:
    """Whether `name` is shaped like a hub id, and is no folder as seen from `here`."""
    return bool(HUB_ID.fullmatch(name)) and not os.path.isdir(here / name)  # noqa: PTH112


class CheckpointFolder:
    """Only data is ever read from it: no pickle, and no code."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self._repository: str | None = None
        self._used: dict[str, Path] = {}
        if is_hub_id(name):
            from huggingface_hub import snapshot_download

            self._repository = "/".join(name.split("/")[:2])
            self._subfolder = Path(*name.split("/")[2:])
            wanted = [(self._subfolder / pattern).as_posix() for pattern in SMALL_FILES]
            with self._downloading():
                snapshot = snapshot_download(
                    self._repository, revision=revision, allow_patterns=wanted
                )
            self._commit = Path(snapshot).name
            self.path = Path(snapshot, self._subfolder)
        else:
            self.path = Path(name).expanduser()
            if not os.path.isdir(self.path):  # noqa: PTH112  never raises
                raise InputError(f"There is no folder {name}. Give a folder or a hub id.")

    def beside(self, name: str, revision: str | None = None) -> "CheckpointFolder":
        """The folder or repository that one of this folder's files refers to."""
        if name and os.path.isdir(self.path / name):  # noqa: PTH112
            return CheckpointFolder(str(self.path / name))
        repository, _, pinned = name.partition("@")  # lerobot writes a revision after the id
        if pinned and is_hub_id(repository) and not os.path.isdir(name):  # noqa: PTH112
            return CheckpointFolder(repository, pinned)
        return CheckpointFolder(name, revision)

    def has(self, name: str) -> bool:
        """For the small files only."""
        return (self.path / name).exists()

    def file(self, name: str) -> Path:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"{self.name} refers to {name}, which lies outside it.")
        if self._repository and not self.has(name):
            from huggingface_hub import errors, hf_hub_download

            with self._downloading(), contextlib.suppress(errors.RemoteEntryNotFoundError):
                remote = (self._subfolder / name).as_posix()
                hf_hub_download(self._repository, remote, revision=self._commit)
        if not (self.path / name).is_file():
            pickles = [*self.path.glob("*.bin"), *self.path.glob("*.pt")] * name.startswith("model")
            fix = (
                f"{pickles[0].name} is a pickle, which can run code: convert it to safetensors"
                if pickles
                else "Copy or download the whole checkpoint"
            )
            raise InputError(f"{self.name} has no {name}. {fix}.")
        self._used[name] = self.path / name
        return self._used[name]

    def json(self, name: str) -> dict[str, Any]:
        return read_document(self.file(name))

    def versioned(self, name: str, format: int) -> dict[str, Any]:
        if (values := self.json(name)).get("format") != format:
            raise InputError(
                f"{self.path / name} has format {values.get('format')}, and this vlatune reads "
                f"format {format}. Upgrade vlatune."
            )
        return values

    def digest(self) -> bytes:
        """SHA-256 of the files read so far."""
        whole = hashlib.sha256()
        for name in sorted(self._used):
            with self._used[name].open("rb") as file:
                whole.update(hashlib.file_digest(file, "sha256").digest())
        return whole.digest()

    @contextlib.contextmanager
    def _downloading(self) -> Iterator[None]:
        from huggingface_hub import errors

        repository = self._repository
        local = (
            f"fetch it elsewhere with `hf download {repository} --local-dir DIR`, and name DIR in "
            "a card as its `checkpoint`, `tokenizer` or `base` (start from a copy of the card in "
            "backends/, if you were using one: its other keys matter)"
        )
        try:
            yield
        except errors.GatedRepoError as error:
            raise InputError(
                f"{repository} is gated. Accept its terms at https://huggingface.co/{repository} "
                f"and run `hf auth login`, or {local}."
            ) from error
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise InputError(
                f"There is no folder {self.name}, and the hub shows no {repository} at that "
                "revision. Check the name; if it is private, run `hf auth login`."
            ) from error
        except Exception as error:  # the client's errors have no common base
            raise InputError(
                f"There is no folder {self.name}, and {repository} cannot be downloaded "
                f"({type(error).__name__}). Check the network, the "
                f"disk and your access (`hf auth login`), or {local}."
            ) from error

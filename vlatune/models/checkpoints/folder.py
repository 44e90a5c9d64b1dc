"""A checkpoint's files, in a local folder, on the Hugging Face hub or in a public bucket.

A card is the user's TOML file about a model.
"""

import contextlib
import fnmatch
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from vlatune.errors import InputError
from vlatune.models.checkpoints.bucket import BucketFolder, in_openpi_cache, is_bucket_address
from vlatune.models.checkpoints.documents import read_document

HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)((?:/\w[\w.-]*)*)/?")  # owner/name, then a subfolder
SENTENCEPIECE_FILE = "paligemma_tokenizer.model"  # openpi's tokenizer
JAX_METADATA_FILE = "params/_METADATA"
# These files are downloaded first and the weights only on demand, so that a checkpoint that cannot
# run is refused before its weights are downloaded.
SMALL_FILES = (
    "*.json",
    "*.jinja",
    "merges.txt",
    "tokenizer.model",
    SENTENCEPIECE_FILE,
    JAX_METADATA_FILE,
)


def is_hub_id(name: str, relative_to: Path = Path()) -> bool:
    """Return whether `name` looks like a hub id and is not also a folder under `relative_to`."""
    if Path(name).name == SENTENCEPIECE_FILE:
        return False
    return bool(HUB_ID.fullmatch(name)) and not _is_folder(relative_to / name)


def _is_folder(path: str | Path) -> bool:
    """Return whether `path` is a folder. Unlike `Path.is_dir`, this never raises an OSError."""
    return os.path.isdir(path)  # noqa: PTH112


class CheckpointFolder:
    """A checkpoint's folder, named by a path, a hub id (owner/name[/subfolder]) or gs://BUCKET/PATH.

    The path or address of openpi's tokenizer file stands for the folder that holds it.
    Only data files are ever read from it. Pickles and code are never loaded.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self._repository: str | None = None  # None unless the folder is on the hub
        self._bucket: BucketFolder | None = None
        self._files_read: dict[str, Path] = {}
        if is_hub_id(name):
            from huggingface_hub import snapshot_download

            owner, repository_name, *subfolders = name.split("/")
            self._repository = f"{owner}/{repository_name}"
            self._subfolder = Path(*subfolders)
            patterns = [(self._subfolder / pattern).as_posix() for pattern in SMALL_FILES]
            with self._explain_download_errors():
                snapshot = snapshot_download(
                    self._repository, revision=revision, allow_patterns=patterns
                )
            self._commit = Path(snapshot).name  # later downloads must come from the same commit
            self.path = Path(snapshot, self._subfolder)
        elif is_bucket_address(name):
            self.path = self._open_bucket(name.rstrip("/"))
        else:
            self.path = Path(name).expanduser()
            if self.path.name == SENTENCEPIECE_FILE:
                if not self.path.exists():
                    raise InputError(f"There is no file {name}. Check the path.")
                self.path = self.path.parent
            if not _is_folder(self.path):
                raise InputError(f"There is no folder {name}. Give a folder or a hub id.")

    def open_reference(self, name: str, revision: str | None = None) -> "CheckpointFolder":
        """Open a folder or hub id that one of this checkpoint's files names, such as a tokenizer.

        A relative path is looked for inside this folder first.
        """
        if name and _is_folder(self.path / name):
            return CheckpointFolder(str(self.path / name))
        repository, _, pinned_revision = name.partition("@")  # lerobot writes owner/name@revision
        if pinned_revision and is_hub_id(repository) and not _is_folder(name):
            return CheckpointFolder(repository, pinned_revision)
        return CheckpointFolder(name, revision)

    def has(self, name: str) -> bool:
        """Return whether the file is on disk. Of a download, only SMALL_FILES are at first."""
        return (self.path / name).exists()

    def file(self, name: str) -> Path:
        """Return the path of a required file, downloading it if necessary."""
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise InputError(f"{self.name} refers to {name}, which lies outside it.")
        if self._repository and not self.has(name):
            from huggingface_hub import errors, hf_hub_download

            path_in_repository = (self._subfolder / name).as_posix()
            # A file that the hub lacks is reported below, like one that a local folder lacks.
            with (
                self._explain_download_errors(),
                contextlib.suppress(errors.RemoteEntryNotFoundError),
            ):
                hf_hub_download(self._repository, path_in_repository, revision=self._commit)
        if self._bucket and name in self._bucket.files:
            self._bucket.fetch(name)
        path = self.path / name
        if not path.is_file():
            raise InputError(f"{self.name} has no {name}. {self._advice_for_missing(name)}")
        self._files_read[name] = path
        return path

    def subfolder(self, name: str) -> Path:
        """Return the path of a subfolder, after downloading all of it if necessary.

        All of its files but the hidden ones count as read, so `digest` covers them.
        """
        if self._repository:
            from huggingface_hub import snapshot_download

            pattern = (self._subfolder / name / "*").as_posix()
            with self._explain_download_errors():
                snapshot_download(self._repository, revision=self._commit, allow_patterns=pattern)
        if self._bucket:
            for file_name in fnmatch.filter(self._bucket.files, f"{name}/*"):
                self._bucket.fetch(file_name)
        for path in (self.path / name).rglob("*"):
            relative_path = path.relative_to(self.path)
            if path.is_file() and not any(part.startswith(".") for part in relative_path.parts):
                self._files_read[relative_path.as_posix()] = path
        return self.path / name

    def json(self, name: str) -> dict[str, Any]:
        """Read a required JSON file as a `Document`, which reports missing keys to the user."""
        return read_document(self.file(name))

    def versioned_json(self, name: str, format: int) -> dict[str, Any]:
        """Read a JSON file that vlatune wrote, and refuse it unless it has this format version."""
        document = self.json(name)
        if document.get("format") != format:
            raise InputError(
                f"{self.path / name} has format {document.get('format')}, and this vlatune reads "
                f"format {format}. Upgrade vlatune."
            )
        return document

    def digest(self) -> bytes:
        """Return one SHA-256 hash of all the files that have been read so far."""
        combined_hash = hashlib.sha256()
        for name in sorted(self._files_read):
            with self._files_read[name].open("rb") as file:
                combined_hash.update(hashlib.file_digest(file, "sha256").digest())
        return combined_hash.digest()

    def _open_bucket(self, address: str) -> Path:
        """Return openpi's own download of `address`, or else begin one with the small files."""
        openpi_copy = in_openpi_cache(address)
        parent_address, _, last_part = address.rpartition("/")
        if last_part == SENTENCEPIECE_FILE:
            if openpi_copy.is_file():
                return openpi_copy.parent
            self._bucket = BucketFolder(parent_address, only=SENTENCEPIECE_FILE)
        elif (openpi_copy / JAX_METADATA_FILE).is_file() and (openpi_copy / "assets").is_dir():
            return openpi_copy
        else:
            self._bucket = BucketFolder(address)
        for name in self._bucket.files:
            if any(fnmatch.fnmatch(name, pattern) for pattern in SMALL_FILES):
                self._bucket.fetch(name)
        return self._bucket.path

    def _advice_for_missing(self, name: str) -> str:
        """Return a sentence that tells the user what to do about a missing file."""
        pickles = [*self.path.glob("*.bin"), *self.path.glob("*.pt")]
        if pickles and name.startswith("model"):
            return f"{pickles[0].name} is a pickle, which can run code: convert it to safetensors."
        if self._bucket:  # it may have been listed while it was still being uploaded
            return f"If the bucket has it by now, delete {self.path} and try again."
        return "Copy or download the whole checkpoint."

    @contextlib.contextmanager
    def _explain_download_errors(self) -> Iterator[None]:
        """Turn any error from the hub's client into an InputError that says how to fix it."""
        from huggingface_hub import errors

        repository = self._repository
        offline_advice = (
            f"fetch it elsewhere with `hf download {repository} --local-dir DIR`, and name DIR in "
            "a card as its `checkpoint`, `tokenizer` or `base` (start from a copy of the card in "
            "backends/, if you were using one: its other keys matter)"
        )
        try:
            yield
        except errors.GatedRepoError as error:
            raise InputError(
                f"{repository} is gated. Accept its terms at https://huggingface.co/{repository} "
                f"and run `hf auth login`, or {offline_advice}."
            ) from error
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError) as error:
            raise InputError(
                f"There is no folder {self.name}, and the hub shows no {repository} at that "
                "revision. Check the name; if it is private, run `hf auth login`."
            ) from error
        except Exception as error:  # the client's errors have no common base class
            raise InputError(
                f"There is no folder {self.name}, and {repository} cannot be downloaded "
                f"({type(error).__name__}). Check the network, the "
                f"disk and your access (`hf auth login`), or {offline_advice}."
            ) from error

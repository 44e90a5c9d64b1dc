"""Downloads from a public Google Cloud Storage bucket, such as gs://openpi-assets.

Requests are anonymous: no credential is looked for or sent.

A card is the user's TOML file about a model.
"""

import base64
import contextlib
import fcntl
import hashlib
import http.client
import json
import logging
import os
import re
import shutil
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

from vlatune.config import cache_folder
from vlatune.errors import InputError

SCHEME = "gs://"
ADDRESS = re.compile(r"gs://([a-z0-9][\w.-]*)/(.+?)/*")  # a bucket, then a path in it
ENDPOINT = "https://storage.googleapis.com"
ENDPOINT_VARIABLE = "VLATUNE_GCS_ENDPOINT"  # names a mirror to use instead
TIMEOUT_S = 60.0
MIN_LOGGED_BYTES = 10**7  # smaller downloads are too brief to mention

log = logging.getLogger("vlatune")


def is_bucket_address(name: str) -> bool:
    """Return whether `name` is meant as an address in Google Cloud Storage."""
    return name.startswith(SCHEME)


def in_openpi_cache(address: str) -> Path:
    """Return where openpi keeps its own download of `address`, if it has made one."""
    cache = Path(os.environ.get("OPENPI_DATA_HOME") or "~/.cache/openpi").expanduser()
    return cache / address.removeprefix(SCHEME)


class StoredFile(NamedTuple):
    """What a bucket's listing says about one file."""

    size: int  # in bytes
    md5: str | None  # in base64; a file that was uploaded in parts has none


class BucketFolder:
    """A folder in a bucket, and its copy in vlatune's cache, which fills as files are fetched.

    The folder is listed once and the listing is kept, so a finished download needs no network.
    With `only`, just that one file of the folder is listed.
    """

    def __init__(self, address: str, only: str = "") -> None:
        self._address = f"{address}/{only}".rstrip("/")
        match = ADDRESS.fullmatch(self._address)
        if not match or not _stays_inside(match[2]):
            raise InputError(f"Write {self._address} as gs://BUCKET/FOLDER.")
        self._bucket = match[1]
        self._prefix = match[2].removesuffix(only) if only else f"{match[2]}/"
        self._only = only
        self.path = cache_folder() / "gs" / self._bucket / self._prefix
        with self._explain_errors():
            self.files = self._read_listing()

    def fetch(self, name: str) -> None:
        """Make sure that the file `name`, which is one of `files`, is whole in the cache."""
        path = self.path / name
        if self._has_right_size(path, name):
            return
        with self._explain_errors(), _locked(self.path):
            if self._has_right_size(path, name):  # another process has just fetched it
                return
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            # Training with openpi leaves a base model's params/ in its cache, without the rest.
            openpi_copy = in_openpi_cache(f"{self._bucket}/{self._prefix}{name}")
            if self._is_intact(openpi_copy, name):
                path.symlink_to(openpi_copy.absolute())
            else:
                self._download(name, path)

    def _read_listing(self) -> dict[str, StoredFile]:
        """Return the folder's files by their relative names, from the cache if possible."""
        saved = self.path / f".listing{self._only}"
        with contextlib.suppress(FileNotFoundError, ValueError):  # a damaged one is made again
            listing = json.loads(saved.read_text())
            return {name: StoredFile(size, md5) for name, (size, md5) in listing.items()}
        files = self._list()
        if not files:
            raise InputError(f"There is nothing at {self._address}. Check the name.")
        with _locked(self.path):
            _unfinished(saved).write_text(json.dumps(files))
            _finish(saved)
        return files

    def _list(self) -> dict[str, StoredFile]:
        """Ask the bucket for the folder's files."""
        files = {}
        for item in self._request_items():
            name = item["name"].removeprefix(self._prefix)
            if _stays_inside(name):
                files[name] = StoredFile(int(item["size"]), item.get("md5Hash"))
        return files

    def _request_items(self) -> Iterator[dict[str, Any]]:
        """Yield the storage service's record of each file, requesting one page at a time."""
        objects = f"storage/v1/b/{self._bucket}/o"
        if self._only:  # a bucket may let anyone read a file, yet not list the folder
            quoted_name = urllib.parse.quote(self._prefix + self._only, safe="")
            with _get(f"{objects}/{quoted_name}") as reply:
                yield json.load(reply)
            return
        query = {"prefix": self._prefix}
        while True:
            with _get(f"{objects}?{urllib.parse.urlencode(query)}") as reply:
                page = json.load(reply)
            yield from page.get("items", ())
            if "nextPageToken" not in page:
                return
            query["pageToken"] = page["nextPageToken"]

    def _download(self, name: str, path: Path) -> None:
        """Download one file, continuing an earlier attempt. It gets its name once it is checked."""
        size = self.files[name].size
        unfinished = _unfinished(path)
        unfinished.touch()
        start = unfinished.stat().st_size
        if start < size:
            if size >= MIN_LOGGED_BYTES:
                log.info("Downloading %s (%.0f MB) to %s", name, size / 1e6, self.path)
            location = urllib.parse.quote(f"{self._bucket}/{self._prefix}{name}")
            with _get(location, Range=f"bytes={start}-") as reply:
                is_continued = reply.status == HTTPStatus.PARTIAL_CONTENT
                with unfinished.open("ab" if is_continued else "wb") as file:
                    shutil.copyfileobj(reply, file)
        if unfinished.stat().st_size < size:
            raise OSError(f"{name} was cut short")
        if not self._is_intact(unfinished, name):
            unfinished.unlink()
            raise InputError(
                f"{name} of {self._address} arrived damaged, or has changed since the download "
                f"began. Try again, and if that fails, delete {self.path}."
            )
        _finish(path)

    def _has_right_size(self, path: Path, name: str) -> bool:
        return path.is_file() and path.stat().st_size == self.files[name].size

    def _is_intact(self, path: Path, name: str) -> bool:
        """Return whether `path` has the size and the checksum of the bucket's file `name`."""
        if not self._has_right_size(path, name):
            return False
        with path.open("rb") as file:
            md5 = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False))
        return self.files[name].md5 in (None, base64.b64encode(md5.digest()).decode())

    @contextlib.contextmanager
    def _explain_errors(self) -> Iterator[None]:
        """Turn a failure of the network or the disk into an InputError that gives the fix."""
        advice = (
            f"copy it with `gcloud storage cp -r {self._address} DIR`, and name the copy in a card "
            "as its `checkpoint` or `tokenizer`"
        )
        try:
            yield
        except InputError:
            raise
        except urllib.error.HTTPError as error:
            raise InputError(
                f"{self._address} cannot be downloaded without a login (HTTP {error.code}). "
                f"Check the name and try again. If the bucket is private, {advice}."
            ) from error
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise InputError(
                f"{self._address} cannot be downloaded to {self.path} ({error}). Check the "
                f"network and the disk, and run this again to continue. Or {advice}."
            ) from error


def _get(location: str, **headers: str) -> Any:
    """Send a GET request to the storage service, and return its open response."""
    endpoint = os.environ.get(ENDPOINT_VARIABLE) or ENDPOINT
    request = urllib.request.Request(f"{endpoint.rstrip('/')}/{location}", headers=headers)
    return urllib.request.urlopen(request, timeout=TIMEOUT_S)


def _stays_inside(name: str) -> bool:
    """Return whether `name` is a plain relative path. A bucket's marker of a folder is not."""
    return not {"", ".", ".."} & set(name.split("/"))


def _unfinished(path: Path) -> Path:
    """Return the hidden name under which `path` is written."""
    return path.with_name(f".{path.name}.partial")


def _finish(path: Path) -> None:
    """Give a written file its name, once it is on the disk.

    Otherwise a power cut could leave a file of the right size, which is trusted, with no content.
    """
    with _unfinished(path).open("ab") as file:
        os.fsync(file.fileno())
    _unfinished(path).replace(path)


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Create `folder`, and wait until no other process is downloading into it."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield

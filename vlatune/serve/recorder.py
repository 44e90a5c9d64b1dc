"""Save a server's observations and chunks, as a folder of `.npz` files that `--data` reads.

Shapes: B observations, H actions per chunk, A action dimensions.
"""

import logging
import queue
import tempfile
import threading
import time
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlatune.arrays import Array
from vlatune.errors import InputError
from vlatune.observation import Observation, recorded_past_camera

# A file is written as soon as it reaches any of these three limits.
MAX_ENTRIES_PER_FILE = 1000
MAX_BYTES_PER_FILE = 64 * 2**20
MAX_SECONDS_PER_FILE = 10

MAX_QUEUED_BYTES = 512 * 2**20  # past this, new entries are dropped until the disk catches up

log = logging.getLogger("vlatune")


class Entry(NamedTuple):
    """The observations of one request, and the chunks that answered them."""

    obs: Observation
    chunks: Array  # [B, H, A]

    @property
    def nbytes(self) -> int:
        """The size of the state, the images and the chunks."""
        image_bytes = sum(frames.nbytes for frames in self.obs.images.values())
        return self.obs.state.nbytes + self.chunks.nbytes + image_bytes


class Recorder:
    """Writes entries to `folder` on its own thread, so that a bad disk never delays a robot."""

    def __init__(self, folder: Path, history_lags: tuple[int, ...] = ()) -> None:
        """`history_lags` are the policy's. The frames of those steps are recorded too."""
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()  # fail now if the folder is not writable
        except OSError as error:
            raise InputError(f"Cannot record into {folder}: {error.strerror}.") from None
        self._folder = folder
        self._history_lags = history_lags
        self._queue = queue.SimpleQueue[Entry | None]()  # None tells the thread to finish
        # Each counter is changed by only one thread, so none of them needs a lock.
        self._bytes_queued = 0
        self._bytes_dequeued = 0
        self._dropped_rows = 0  # observations lost because the queue was full
        self._failed_rows = 0  # observations lost because writing failed
        self._thread = threading.Thread(target=self._write_until_closed, daemon=True)
        self._thread.start()

    def add(self, obs: Observation, chunks: Array) -> None:
        """Queue `obs` and its `chunks` [B, H, A] without blocking. Do not change them later."""
        if self._bytes_queued - self._bytes_dequeued > MAX_QUEUED_BYTES:
            self._dropped_rows += len(obs)
            return
        if self._history_lags:
            obs = self._with_past_as_cameras(obs)
        entry = Entry(obs, chunks)
        self._bytes_queued += entry.nbytes
        self._queue.put(entry)

    def close(self) -> None:
        """Write everything that is queued, and log how many observations were lost, if any."""
        self._queue.put(None)
        self._thread.join()
        lost_rows = self._dropped_rows + self._failed_rows
        if lost_rows:
            log.warning("%s observations could not be recorded.", f"{lost_rows:,}")

    def _with_past_as_cameras(self, obs: Observation) -> Observation:
        """Return `obs` with the frames of each earlier step as more cameras."""
        past = obs.past or [obs] * len(self._history_lags)
        images = dict(obs.images)
        for lag, earlier in zip(self._history_lags, past, strict=True):
            for name, frames in earlier.images.items():
                images[recorded_past_camera(name, lag)] = frames
        return Observation(obs.state, images, obs.prompt)

    def _write_until_closed(self) -> None:
        """Collect entries from the queue, and write each file when it is full or old enough."""
        entries: list[Entry] = []  # the contents of the next file
        file_bytes = 0
        write_at = 0.0
        while True:
            timeout_s = max(write_at - time.monotonic(), 0) if entries else None
            try:
                entry = self._queue.get(timeout=timeout_s)
            except queue.Empty:
                self._flush(entries)
                continue
            if entry is None:
                self._flush(entries)
                return
            is_full = len(entries) >= MAX_ENTRIES_PER_FILE or file_bytes >= MAX_BYTES_PER_FILE
            # All the observations in one file must have the same shapes.
            if entries and (is_full or entry.obs.shapes() != entries[0].obs.shapes()):
                self._flush(entries)
            if not entries:
                file_bytes = 0
                write_at = time.monotonic() + MAX_SECONDS_PER_FILE
            entries.append(entry)
            file_bytes += entry.nbytes
            self._bytes_dequeued += entry.nbytes

    def _flush(self, entries: list[Entry]) -> None:
        """Write `entries` to a new file, if there are any, and empty the list."""
        if not entries:
            return
        obs = Observation.join([entry.obs for entry in entries])
        arrays: dict[str, Any] = {
            **obs.images,
            "state": obs.state,
            "prompt": np.array(obs.prompt),
            "chunks": np.concatenate([entry.chunks for entry in entries]),
        }
        entries.clear()
        # Write under another name first, so that a reader never sees half a file.
        partial = self._folder / f"{datetime.now():%Y%m%d-%H%M%S-%f}.partial"
        try:
            with partial.open("xb") as file:
                np.savez(file, **arrays)
            partial.rename(partial.with_suffix(".npz"))
        except OSError as error:
            if not self._failed_rows:  # log only the first failure
                log.error(
                    "Cannot record into %s: %s. Serving goes on.", self._folder, error.strerror
                )
            self._failed_rows += len(obs)
            partial.unlink(missing_ok=True)

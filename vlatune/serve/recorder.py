"""Keeps what a server saw and answered, as a folder of `.npz` files that `--data` reads."""

import logging
import queue
import tempfile
import threading
import time
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np

from vlatune.errors import InputError
from vlatune.spec import Array, Observation

ROWS_A_FILE, BYTES_A_FILE, SECONDS_A_FILE = 1000, 64 * 2**20, 10
MAX_BYTES_WAITING = 512 * 2**20

Entry = tuple[Observation, Array]  # with its chunks, [B, H, A]

log = logging.getLogger("vlatune")


class Recorder:
    """The disk has a thread of its own. If it falls behind or fails, the robot is still served."""

    def __init__(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise InputError(f"Cannot record into {folder}: {error.strerror}.") from None
        self._folder, self._queue = folder, queue.SimpleQueue[Entry | None]()
        self._bytes_added = self._bytes_taken = self._skipped = self._unwritten = 0
        self._thread = threading.Thread(target=self._gather, daemon=True)
        self._thread.start()

    def add(self, obs: Observation, chunks: Array) -> None:
        if self._bytes_added - self._bytes_taken > MAX_BYTES_WAITING:
            self._skipped += len(obs)
            return
        self._bytes_added += _size((obs, chunks))
        self._queue.put((obs, chunks))

    def close(self) -> None:
        self._queue.put(None)
        self._thread.join()
        if lost := self._skipped + self._unwritten:
            log.warning("%s observations could not be recorded.", f"{lost:,}")

    def _gather(self) -> None:
        entries: list[Entry] = []
        size, due = 0, 0.0
        while True:
            try:
                entry = self._queue.get(timeout=max(due - time.monotonic(), 0) if entries else None)
            except queue.Empty:
                self._write(entries)
                continue
            is_full = len(entries) >= ROWS_A_FILE or size >= BYTES_A_FILE
            if entries and (not entry or is_full or entry[0].shapes() != entries[0][0].shapes()):
                self._write(entries)
            if entry is None:
                return
            if not entries:
                size, due = 0, time.monotonic() + SECONDS_A_FILE
            entries.append(entry)
            size += _size(entry)
            self._bytes_taken += _size(entry)

    def _write(self, entries: list[Entry]) -> None:
        """And empty the list. A file appears only when it is whole."""
        parts, chunks = zip(*entries, strict=True)
        entries.clear()
        obs = Observation.join(parts)
        arrays = {
            "state": obs.state,
            "prompt": np.array(obs.prompt),
            "chunks": np.concatenate(chunks),
        }
        contents: dict[str, Any] = {**obs.images, **arrays}
        partial = self._folder / f"{datetime.now():%Y%m%d-%H%M%S-%f}.partial"
        try:
            with partial.open("xb") as file:
                np.savez(file, **contents)
            partial.rename(partial.with_suffix(".npz"))
        except OSError as error:
            if not self._unwritten:
                log.error(
                    "Cannot record into %s: %s. Serving goes on.", self._folder, error.strerror
                )
            self._unwritten += len(obs)
            partial.unlink(missing_ok=True)


def _size(entry: Entry) -> int:
    obs, chunks = entry
    return obs.state.nbytes + chunks.nbytes + sum(frames.nbytes for frames in obs.images.values())

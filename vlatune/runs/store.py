"""A run's one SQLite file. docs/runs.md describes the format."""

import contextlib
import fcntl
import functools
import io
import json
import shutil
import sqlite3
import tempfile
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlatune.addresses import without_secrets
from vlatune.control.setting import Setting
from vlatune.errors import InputError, RunError
from vlatune.runs.episodes import EpisodeJob, EpisodeResult
from vlatune.spec import Array

FILE = "run.sqlite"
FORMAT = 1
APPLICATION_ID = int.from_bytes(b"vlat")
SCHEMA = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
CREATE TABLE facts (name TEXT PRIMARY KEY, value TEXT NOT NULL);
CREATE TABLE arrays (name TEXT PRIMARY KEY, npz BLOB NOT NULL);
CREATE TABLE commands (id INTEGER PRIMARY KEY, started TEXT NOT NULL, details TEXT NOT NULL);
CREATE TABLE episodes (
    cell TEXT NOT NULL, task TEXT NOT NULL, episode INTEGER NOT NULL,
    command INTEGER NOT NULL REFERENCES commands,
    success INTEGER NOT NULL, reward REAL NOT NULL,
    steps INTEGER NOT NULL, replans INTEGER NOT NULL, tallies TEXT NOT NULL,
    actions BLOB NOT NULL, rewards BLOB NOT NULL,
    UNIQUE (cell, task, episode)
);
CREATE INDEX outcomes ON episodes (cell, task, episode, success, reward, steps);
COMMIT;
"""


class Outcomes(NamedTuple):
    """One cell's episodes, as arrays [tasks, episodes]."""

    stored: Array
    success: Array
    reward: Array  # each episode's maximum
    steps: Array  # for a solved episode, the step of its first success


class Store:
    def __init__(self, folder: Path, database: sqlite3.Connection) -> None:
        self.folder, self._db = folder, database

    def require_protocol(self, protocol: Mapping[str, Any]) -> None:
        """Refuse a run that holds episodes of another protocol. An empty one takes this one."""
        stored = self.fact("protocol") or {}
        if not self.has_episodes():
            with self._db:
                self._db.execute("DELETE FROM facts")
                self._db.execute("DELETE FROM arrays")
            self.put_fact("protocol", protocol)
        elif not stored.get("action_kind") and stored == {**protocol, "action_kind": None}:
            # Without it no cell could hold the robot still, so no stored episode depends on it.
            self.put_fact("protocol", protocol)
        elif changes := [
            f"{key} was {stored.get(key)!r} and is now {protocol.get(key)!r}"
            for key in {**stored, **protocol}
            if stored.get(key) != protocol.get(key)
        ]:
            raise self.differs("; ".join(changes))

    def has_episodes(self) -> bool:
        return self._db.execute("SELECT 1 FROM episodes LIMIT 1").fetchone() is not None

    def differs(self, how: str) -> InputError:
        return InputError(
            f"{self.folder} holds a run that differs from this one: {how}. "
            "It is left as it is. Choose another --out."
        )

    def log_command(self, details: Mapping[str, Any]) -> int:
        """Note the options and versions behind the episodes that follow, and return their id."""
        started = datetime.now(UTC).isoformat(timespec="seconds")
        with self._db:
            query = "INSERT INTO commands (started, details) VALUES (?, ?) RETURNING id"
            return self._db.execute(query, (started, json.dumps(details))).fetchall()[0][0]

    def add(self, records: Sequence[EpisodeResult], command: int) -> None:
        rows = [
            (
                *(_cell_key(job.setting), job.episode.task, job.episode.index, command),
                *(success, float(rewards.max()), len(rewards), replans, json.dumps(tallies)),
                *(actions.astype("<f4").tobytes(), rewards.astype("<f8").tobytes()),
            )
            for job, success, replans, actions, rewards, tallies, *_ in records
        ]
        with self._db:
            self._db.executemany("INSERT INTO episodes VALUES (?,?,?,?,?,?,?,?,?,?,?)", rows)

    def remove(self, job: EpisodeJob) -> None:
        with self._db:
            query = "DELETE FROM episodes WHERE cell = ? AND task = ? AND episode = ?"
            self._db.execute(query, (_cell_key(job.setting), *job.episode[:2]))

    def outcomes(self, cell: Setting, tasks: Sequence[str], episodes: int) -> Outcomes:
        """The first `episodes` of each task; the store may hold more, or fewer."""
        shape = (len(tasks), episodes)
        found = Outcomes(
            np.zeros(shape, bool), np.zeros(shape, bool), np.zeros(shape), np.zeros(shape, int)
        )
        query = (
            "SELECT episode, success, reward, steps FROM episodes INDEXED BY outcomes "
            "WHERE cell = ? AND task = ? AND episode < ?"
        )
        columns = np.dtype([("episode", int), ("success", bool), ("reward", float), ("steps", int)])
        for row, task in enumerate(tasks):
            stored = np.fromiter(
                self._db.execute(query, (_cell_key(cell), task, episodes)), columns
            )
            found.stored[row, stored["episode"]] = True
            for name in ("success", "reward", "steps"):
                getattr(found, name)[row, stored["episode"]] = stored[name]
        return found

    def tallies(self, cell: Setting, task: str, episodes: Container[int]) -> dict[str, float]:
        """Summed over these episodes of the task, with their steps and replans."""
        sums = Counter[str]()
        query = "SELECT episode, steps, replans, tallies FROM episodes WHERE cell = ? AND task = ?"
        for episode, steps, replans, tallies in self._db.execute(query, (_cell_key(cell), task)):
            if episode in episodes:
                sums.update(json.loads(tallies) | {"steps": steps, "replans": replans})
        return dict(sums)

    def rewards(self, cell: Setting, task: str, episodes: Container[int]) -> Iterator[Array]:
        query = "SELECT episode, rewards FROM episodes WHERE cell = ? AND task = ?"
        for episode, rewards in self._db.execute(query, (_cell_key(cell), task)):
            if episode in episodes:
                yield np.frombuffer(rewards, "<f8")

    def highest_indices(self, command: int) -> dict[Setting, int]:
        """For each cell, among the episodes that `command` ran."""
        query = "SELECT cell, max(episode) FROM episodes WHERE command = ? GROUP BY cell"
        return {_cell_of(cell): index for cell, index in self._db.execute(query, (command,))}

    def extent(self) -> tuple[list[Setting], set[str], int]:
        """The cells and the tasks that have episodes, and one more than the highest index."""
        query = "SELECT cell, task, max(episode) FROM episodes GROUP BY cell, task"
        cells, tasks, highest = zip(*self._db.execute(query), strict=True)
        return list(map(_cell_of, dict.fromkeys(cells))), set(tasks), max(highest) + 1

    def commands(self) -> list[dict[str, Any]]:
        query = "SELECT id, started, details FROM commands ORDER BY id"
        rows = self._db.execute(query)
        found = [{"id": id, "started": started, **json.loads(text)} for id, started, text in rows]
        for options in (command.get("options", {}) for command in found):
            if "model" in options:  # version 0.1.0 stored a server's password with it
                options["model"] = without_secrets(options["model"])
        return found

    def listing(self) -> Iterator[tuple[Setting, str, int, bool]]:
        """(cell, task, episode, success) of every episode, the lowest indices first."""
        query = "SELECT cell, task, episode, success FROM episodes ORDER BY episode, task, cell"
        for cell, task, episode, success in self._db.execute(query):
            yield _cell_of(cell), task, episode, bool(success)

    def traces(self, cell: Setting, task: str, episode: int) -> tuple[bytes, bytes]:
        """An episode's actions and rewards, as stored."""
        query = "SELECT actions, rewards FROM episodes WHERE cell = ? AND task = ? AND episode = ?"
        return self._db.execute(query, (_cell_key(cell), task, episode)).fetchone()

    def fact(self, name: str) -> Any:
        row = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return row and json.loads(row[0])

    def put_fact(self, name: str, value: Any) -> None:
        with self._db:
            self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def arrays(self, name: str) -> dict[str, Array] | None:
        row = self._db.execute("SELECT npz FROM arrays WHERE name = ?", (name,)).fetchone()
        return row and dict(np.load(io.BytesIO(row[0])))

    def arrays_named(self, prefix: str) -> list[dict[str, Array]]:
        rows = self._db.execute("SELECT npz FROM arrays WHERE name GLOB ?", (f"{prefix}*",))
        return [dict(np.load(io.BytesIO(npz))) for (npz,) in rows]

    def put_arrays(self, name: str, arrays: Mapping[str, Any]) -> None:
        np.savez_compressed(buffer := io.BytesIO(), **arrays)
        with self._db:
            self._db.execute("REPLACE INTO arrays VALUES (?, ?)", (name, buffer.getvalue()))


@contextlib.contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    """The run in `folder`, made if it is new, and closed to other writers meanwhile."""
    path = folder / FILE
    with contextlib.ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((folder / "run.lock").open("a"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            database = stack.enter_context(contextlib.closing(sqlite3.connect(path)))
            _prepare(database, path)
        except BlockingIOError:
            raise InputError(
                f"Another command is writing to {folder}. Wait for it, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(
                f"Cannot write to the folder {folder}: {error.strerror}. Choose another --out."
            ) from None
        except sqlite3.Error as error:
            raise InputError(f"Cannot use {path}: {error}. Choose another --out.") from None
        try:
            yield Store(folder, database)
        except sqlite3.Error as error:
            raise RunError(
                f"Cannot go on with {path}: {error}. What it held is untouched; once the cause is "
                "fixed, the same command resumes."
            ) from error


@contextlib.contextmanager
def read_store(folder: Path) -> Iterator[Store]:
    """The run in `folder` as it stands now, even while a command is writing to it."""
    folder = folder.parent if folder.name == FILE else folder
    if not (path := folder / FILE).is_file():
        raise InputError(f"{folder} is not a run: it has no {FILE}. Give a grid's --out folder.")
    try:
        with _connect_to_read(path) as database:
            database.execute("BEGIN")  # one snapshot for every query
            store = Store(folder, database)
            if _is_new(database, path) or not store.has_episodes():
                raise InputError(f"{folder} holds no episodes yet.")
            yield store
    except sqlite3.Error as error:
        raise InputError(f"Cannot read {path}: {error}.") from None


@contextlib.contextmanager
def _connect_to_read(path: Path) -> Iterator[sqlite3.Connection]:
    """Even a reader makes a file beside the store, which a read-only disk does not allow."""
    address = f"{path.absolute().as_uri()}?mode=ro"
    with contextlib.ExitStack() as stack:

        def connect(address: str) -> sqlite3.Connection:
            return stack.enter_context(contextlib.closing(sqlite3.connect(address, uri=True)))

        database = connect(address)
        try:
            database.execute("PRAGMA user_version")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode & 0xFF not in (
                sqlite3.SQLITE_CANTOPEN,
                sqlite3.SQLITE_READONLY,
            ):
                raise
            if (log := path.with_name(f"{FILE}-wal")).exists():  # it holds the latest episodes
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                try:
                    for file in (path, log):
                        shutil.copyfile(file, scratch / file.name)
                except OSError as cause:
                    raise InputError(
                        f"Cannot copy {file} from its read-only folder to {scratch.parent}: "
                        f"{cause.strerror}. Copy the run to a folder that you can write to."
                    ) from None
                database = connect((scratch / FILE).as_uri())
            else:
                database = connect(f"{address}&immutable=1")
        yield database


def _is_new(database: sqlite3.Connection, path: Path) -> bool:
    """Refuses a file that is neither new nor a store of this format."""
    (owner,) = database.execute("PRAGMA application_id").fetchone()
    (version,) = database.execute("PRAGMA user_version").fetchone()
    if not database.execute("SELECT 1 FROM sqlite_master").fetchall():
        return True
    if owner != APPLICATION_ID:
        raise InputError(f"{path} is not a vlatune run. Choose another folder.")
    if version != FORMAT:
        raise InputError(
            f"{path} has format {version}, and this vlatune reads format {FORMAT}. "
            "Upgrade vlatune, or choose another folder."
        )
    return False


def _prepare(database: sqlite3.Connection, path: Path) -> None:
    is_new = _is_new(database, path)
    if database.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):  # writing could spread it
        raise InputError(
            f"{path} is damaged, and is left as it is. sqlite3's .recover command can save what "
            "is whole; or choose another --out."
        )
    # A commit then survives a killed process without waiting for the disk.
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = NORMAL")
    if is_new:
        database.executescript(SCHEMA)


def _cell_key(cell: Setting) -> str:
    return json.dumps(cell.stored())


@functools.cache
def _cell_of(key: str) -> Setting:
    return Setting.from_stored(json.loads(key))

"""Opens a run's SQLite file for reading, even on a read-only disk."""

import contextlib
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from vlatune.errors import InputError

CANNOT_WRITE_CODES = (sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_READONLY)


@contextlib.contextmanager
def connect_read_only(path: Path) -> Iterator[sqlite3.Connection]:
    """Yield a connection that reads the database at `path`.

    With write-ahead logging, even a reader must create a file beside the database. Where the disk
    does not allow that, the database is opened as immutable. That would ignore a leftover log,
    which holds the latest episodes, so a database that has one is read from a temporary copy.
    """
    uri = f"{path.absolute().as_uri()}?mode=ro"
    with contextlib.ExitStack() as stack:

        def connect(uri: str) -> sqlite3.Connection:
            return stack.enter_context(contextlib.closing(sqlite3.connect(uri, uri=True)))

        database = connect(uri)
        try:
            database.execute("PRAGMA user_version")  # SQLite opens the file only on first use.
        except sqlite3.OperationalError as error:
            primary_code = error.sqlite_errorcode & 0xFF
            if primary_code not in CANNOT_WRITE_CODES:
                raise
            write_ahead_log = path.with_name(f"{path.name}-wal")
            if write_ahead_log.exists():
                scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                _copy_into(scratch, path)
                _copy_into(scratch, write_ahead_log)
                database = connect((scratch / path.name).as_uri())
            else:
                database = connect(f"{uri}&immutable=1")
        yield database


def _copy_into(scratch: Path, file: Path) -> None:
    try:
        shutil.copyfile(file, scratch / file.name)
    except OSError as error:
        raise InputError(
            f"Cannot copy {file} from its read-only folder to {scratch.parent}: "
            f"{error.strerror}. Copy the run to a folder that you can write to."
        ) from None

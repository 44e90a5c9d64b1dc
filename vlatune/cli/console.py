"""Standard output, logging and exit statuses, as every command handles them."""

import atexit
import contextlib
import ctypes
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from vlatune.errors import (
    DEBUG_VARIABLE,
    InputError,
    RunError,
    describe_unexpected,
    print_traceback_if_asked,
)

# Exit statuses.
FAILED = 1
BAD_INPUT = 2
INTERRUPTED = 130  # the shell's convention: 128 + SIGINT

STDOUT_FD = 1
STDERR_FD = 2

# --debug sets this variable while the options are parsed, which is before a command starts.
_INHERITED_DEBUG_VALUE = os.environ.get(DEBUG_VARIABLE)


@contextlib.contextmanager
def command(if_interrupted: str) -> Iterator[TextIO]:
    """Run the body of a command, and yield the stream on which it prints its result.

    Only that stream reaches standard output. Log messages, and whatever a policy or a library
    prints, go to standard error. An exception becomes a one-line message and an exit status.
    Standard output, the logger and --debug are restored afterward, so that one process can run
    several commands.

    Args:
        if_interrupted: A sentence that tells the user what state Ctrl-C has left things in.
    """
    with _logging_to_stderr() as log, _reserved_stdout() as output:
        try:
            yield output
        except KeyboardInterrupt as interruption:
            print_traceback_if_asked(interruption)
            log.error("Interrupted. %s", if_interrupted)
            raise SystemExit(INTERRUPTED) from None
        except Exception as error:
            print_traceback_if_asked(error)
            is_expected = isinstance(error, InputError | RunError)
            log.error("Error: %s", error if is_expected else describe_unexpected(error))
            raise SystemExit(BAD_INPUT if isinstance(error, InputError) else FAILED) from None
        finally:
            _undo_debug_option()


def print_result(
    result: Any, as_json: bool, print_as_text: Callable[[Any, TextIO], None], output: TextIO
) -> None:
    """Print a result to `output`, as one line of JSON or else through `print_as_text`."""
    if as_json:
        print(json.dumps(result.to_dict()), file=output)
    else:
        print_as_text(result, output)


class _StderrHandler(logging.Handler):
    """A log handler that prints each message, with no prefix, to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        """Look up `sys.stderr` for each message, because a progress bar replaces it."""
        print(record.getMessage(), file=sys.stderr)


@contextlib.contextmanager
def _logging_to_stderr() -> Iterator[logging.Logger]:
    """Yield vlatune's logger, set to print INFO and above to standard error and nowhere else."""
    log = logging.getLogger("vlatune")
    previous_handlers = log.handlers
    previous_propagate = log.propagate
    previous_level = log.level
    log.handlers = [_StderrHandler()]
    log.propagate = False
    log.setLevel(logging.INFO)
    try:
        yield log
    finally:
        log.handlers = previous_handlers
        log.propagate = previous_propagate
        log.setLevel(previous_level)


@contextlib.contextmanager
def _reserved_stdout() -> Iterator[TextIO]:
    """Yield a private stream to standard output, and send all other prints to standard error."""
    original_fd = os.dup(STDOUT_FD)
    with os.fdopen(original_fd, "w", encoding=sys.stdout.encoding, errors="replace") as output:
        _redirect_stdout(STDERR_FD)
        try:
            yield output
        finally:
            _redirect_stdout(original_fd)
            # Exit handlers and destructors may print as the process ends, which would spoil
            # --json. The handler that is registered last runs before all of them.
            atexit.unregister(_redirect_stdout)
            atexit.register(_redirect_stdout, STDERR_FD)


def _redirect_stdout(target_fd: int) -> None:
    """Point file descriptor 1 at `target_fd`. Replacing `sys.stdout` would miss native code."""
    with contextlib.suppress(OSError, ValueError):  # the stream is closed, or its reader has gone
        sys.stdout.flush()
    ctypes.CDLL(None).fflush(None)  # what C code has printed waits in a buffer of its own
    os.dup2(target_fd, STDOUT_FD)


def _undo_debug_option() -> None:
    """Give the debugging variable the value that this process started with."""
    if _INHERITED_DEBUG_VALUE is None:
        os.environ.pop(DEBUG_VARIABLE, None)
    else:
        os.environ[DEBUG_VARIABLE] = _INHERITED_DEBUG_VALUE

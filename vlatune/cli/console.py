"""What every command does with its streams and its exit status."""

import contextlib
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import typer

from vlatune.errors import InputError, RunError, describe_unexpected, print_traceback_if_asked

FAILED, BAD_INPUT, INTERRUPTED = 1, 2, 130


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print(record.getMessage(), file=sys.stderr)  # looked up now: a progress bar swaps it


@contextlib.contextmanager
def command(if_interrupted: str) -> Iterator[TextIO]:
    """Yield standard output, keep everyone else's prints off it, and turn errors into statuses."""
    log = logging.getLogger("vlatune")
    log.handlers, log.propagate = [_Messages()], False
    log.setLevel(logging.INFO)
    with os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="replace") as output:
        os.dup2(2, 1)  # at the descriptor, since native libraries print too
        try:
            yield output
        except KeyboardInterrupt as interruption:
            print_traceback_if_asked(interruption)
            log.error("Interrupted. %s", if_interrupted)
            raise typer.Exit(INTERRUPTED) from None
        except Exception as error:
            print_traceback_if_asked(error)
            is_ours = isinstance(error, InputError | RunError)
            log.error("Error: %s", error if is_ours else describe_unexpected(error))
            raise typer.Exit(BAD_INPUT if isinstance(error, InputError) else FAILED) from None


def print_result(
    result: Any, as_json: bool, in_words: Callable[[Any, TextIO], None], output: TextIO
) -> None:
    if as_json:
        print(json.dumps(result.to_dict()), file=output)
    else:
        in_words(result, output)

"""The two ways in which vlatune fails, and help with mistyped names."""

import difflib
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path


class InputError(ValueError):
    """The request cannot be met as given. The message names the cause and the fix."""


class RunError(RuntimeError):
    """Something failed while running. What was stored before is kept."""


def unknown(kind: str, name: str, choices: Iterable[str], hint: str = "") -> InputError:
    """The error for a name that is not among `choices`, with the nearest one."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    guess = f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(by_folded.values())
    return InputError(f"Unknown {kind} {name!r}.{guess} Choose from: {listed}{hint}.")


def choose(kind: str, name: str, choices: Iterable[str], hint: str = "") -> str:
    """The choice that `name` means, whatever its letter case and surrounding spaces."""
    choices = list(choices)
    for choice in choices:
        if choice.casefold() == name.strip().casefold():
            return choice
    raise unknown(kind, name, choices, hint)


def is_users(file: str) -> bool:
    """Whether `file` is the user's own code: not Python's, an installed package's, or vlatune's."""
    others = (sysconfig.get_path("stdlib"), f"{Path(__file__).parent}/", "<")
    return not file.startswith(others) and not re.search(r"/(site|dist)-packages/", file)


def describe(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own code that it came through."""
    own = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users(frame.filename)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{type(error).__name__}: {error}{place}"

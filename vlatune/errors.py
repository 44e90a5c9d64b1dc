"""The two ways in which vlatune fails, and help with mistyped names."""

import difflib
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

DEBUG_VARIABLE = "VLATUNE_DEBUG"  # --debug sets it, so that it reaches worker processes too
PACKAGE = Path(__file__).parent


class InputError(ValueError):
    """The request cannot be met as given. The message names the cause and the fix."""


class RunError(RuntimeError):
    """Something failed while running. What was stored before is kept."""


def unknown_name_error(kind: str, name: str, choices: Iterable[str], hint: str = "") -> InputError:
    """The error for a name that is not among `choices`, with the nearest one."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.casefold(), by_folded, n=1)
    guess = f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
    listed = ", ".join(by_folded.values())
    return InputError(f"Unknown {kind} {name!r}.{guess} Choose from: {listed}{hint}.")


def match_choice(kind: str, name: str, choices: Iterable[str], hint: str = "") -> str:
    """The choice that `name` means, whatever its letter case and surrounding spaces."""
    choices = list(choices)
    for choice in choices:
        if choice.casefold() == name.strip().casefold():
            return choice
    raise unknown_name_error(kind, name, choices, hint)


def is_user_file(file: str) -> bool:
    """Whether `file` is the user's own code: not Python's, an installed package's, or vlatune's."""
    others = (sysconfig.get_path("stdlib"), f"{PACKAGE}/", "<")
    return not file.startswith(others) and not re.search(r"/(site|dist)-packages/", file)


def describe_error(error: BaseException) -> str:
    """An exception in one line, with the last place in the user's own code that it came through."""
    return f"{type(error).__name__}: {error}{_last_place(_users_frames(error))}"


def describe_unexpected(error: BaseException) -> str:
    """For an exception that is neither an `InputError` nor a `RunError`."""
    advice = "Add --debug for the traceback"
    if _users_frames(error):
        return (
            f"{describe_error(error)}. If that line is not at fault, this is an internal error in "
            f"vlatune. {advice}."
        )
    return (
        f"vlatune met an internal error, {describe_error(error)}{_last_place(_our_frames(error))}. "
        f"{advice}, and please report it as a bug."
    )


def raised_inside(error: BaseException, *subpackages: str) -> bool:
    """Whether it came through one of these parts of vlatune, and through none of a user's code."""
    folders = tuple(f"{PACKAGE / name}/" for name in subpackages)
    is_ours = any(frame.filename.startswith(folders) for frame in _our_frames(error))
    return is_ours and not _users_frames(error)


def print_traceback_if_asked(error: BaseException) -> None:
    """Under --debug, with every exception that led to it, even one that `from None` hid."""
    if os.environ.get(DEBUG_VARIABLE):
        link: BaseException | None = error
        while link is not None:
            link.__suppress_context__ = False
            link = link.__context__
        traceback.print_exception(error)


def _users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if is_user_file(frame.filename)]


def _our_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if frame.filename.startswith(f"{PACKAGE}/")]


def _last_place(frames: list[traceback.FrameSummary]) -> str:
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""

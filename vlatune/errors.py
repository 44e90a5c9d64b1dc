"""vlatune's two exception types, and functions that turn exceptions into short messages."""

import difflib
import os
import re
import sysconfig
import traceback
from collections.abc import Iterable
from pathlib import Path

# --debug sets this environment variable, so that worker processes inherit the choice.
DEBUG_VARIABLE = "VLATUNE_DEBUG"
PACKAGE_FOLDER = Path(__file__).parent


class InputError(ValueError):
    """The request cannot be met as given. The message names the cause and the fix."""


class RunError(RuntimeError):
    """Something failed while running. Results that were already stored are kept."""


def unknown_name_error(kind: str, name: str, choices: Iterable[str], hint: str = "") -> InputError:
    """Return an error that says `name` is unknown, suggests the nearest choice and lists them all.

    `kind` says what was being named, such as "solver". `hint` is appended to the list of choices.
    """
    choice_by_lowercase = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(name.casefold(), choice_by_lowercase, n=1)
    suggestion = f" Did you mean {choice_by_lowercase[nearest[0]]!r}?" if nearest else ""
    all_choices = ", ".join(choice_by_lowercase.values())
    return InputError(f"Unknown {kind} {name!r}.{suggestion} Choose from: {all_choices}{hint}.")


def match_choice(kind: str, name: str, choices: Iterable[str], hint: str = "") -> str:
    """Return the choice that equals `name`, ignoring letter case and surrounding spaces.

    If there is none, raise `unknown_name_error` with the same arguments.
    """
    choices = list(choices)
    for choice in choices:
        if choice.casefold() == name.strip().casefold():
            return choice
    raise unknown_name_error(kind, name, choices, hint)


def is_user_file(file: str) -> bool:
    """Return whether `file` is the user's code: not part of Python, a package or vlatune."""
    # Code with no file has a name such as "<frozen importlib._bootstrap>".
    library_prefixes = (sysconfig.get_path("stdlib"), f"{PACKAGE_FOLDER}/", "<")
    return not file.startswith(library_prefixes) and not re.search(r"/(site|dist)-packages/", file)


def describe_error(error: BaseException) -> str:
    """Describe an exception in one line, with the last line of user code in its traceback."""
    return f"{type(error).__name__}: {error}{_last_location(_user_frames(error))}"


def describe_unexpected(error: BaseException) -> str:
    """Describe an exception that is not an InputError or a RunError, and say what to do next."""
    advice = "Add --debug for the traceback"
    if _user_frames(error):
        return (
            f"{describe_error(error)}. If that line is not at fault, this is an internal error in "
            f"vlatune. {advice}."
        )
    location = _last_location(_vlatune_frames(error))
    return (
        f"vlatune met an internal error, {describe_error(error)}{location}. "
        f"{advice}, and please report it as a bug."
    )


def raised_inside(error: BaseException, *subpackages: str) -> bool:
    """Return whether the traceback includes one of vlatune's `subpackages` and no user code."""
    folders = tuple(f"{PACKAGE_FOLDER / name}/" for name in subpackages)
    is_inside = any(frame.filename.startswith(folders) for frame in _vlatune_frames(error))
    return is_inside and not _user_frames(error)


def print_traceback_if_asked(error: BaseException) -> None:
    """Print the traceback if --debug is on, including the causes that `raise ... from None` hid."""
    if not os.environ.get(DEBUG_VARIABLE):
        return
    cause: BaseException | None = error
    while cause is not None:
        cause.__suppress_context__ = False
        cause = cause.__context__
    traceback.print_exception(error)


def _user_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if is_user_file(frame.filename)]


def _vlatune_frames(error: BaseException) -> list[traceback.FrameSummary]:
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if frame.filename.startswith(f"{PACKAGE_FOLDER}/")]


def _last_location(frames: list[traceback.FrameSummary]) -> str:
    """Return " (file, line n)" for the innermost frame, or "" if there are no frames."""
    return f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""

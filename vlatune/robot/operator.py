"""The person at the keyboard. Each answer is one key, typed after its question was shown."""

import logging
import math
import os
import select
import termios
import time
import tty
from typing import Any, Self

from vlatune.errors import InputError

STDIN = 0
ENTER = "\n"
QUIT = "q"
QUIET_S = 0.5  # after the last key and before a question, which outlasts an Enter from habit
MAX_STALE_S = 30  # for which input may keep coming before a question

log = logging.getLogger("vlatune")


class Operator:
    """Standard input is a terminal, which gives single keys, or a pipe, which gives lines."""

    def __init__(self, is_present: bool = True) -> None:
        self.is_present = is_present
        self._terminal: list[Any] | None = None
        self._typed_at = -math.inf
        self._is_mid_line = False

    def __enter__(self) -> Self:
        if self.is_present and os.isatty(STDIN):
            self._terminal = termios.tcgetattr(STDIN)
            tty.setcbreak(STDIN)
        return self

    def __exit__(self, *_: object) -> None:
        if self._terminal:
            termios.tcsetattr(STDIN, termios.TCSAFLUSH, self._terminal)

    def read(self) -> str:
        """Wait for input, and give all of it less the Enter that ends it.

        Only an Enter on a line of its own gives `ENTER`. The end of the input means that nobody
        is there, and so gives `QUIT`.
        """
        text = os.read(STDIN, 65_536).decode("latin-1").lower()
        text = text.replace("\r\n", ENTER).replace("\r", ENTER)
        if not text:
            return QUIT
        ends_earlier_line = self._is_mid_line
        self._is_mid_line = self._terminal is None and not text.endswith(ENTER)
        self._typed_at = time.monotonic()
        if text == ENTER and not ends_earlier_line:
            return ENTER
        return text[:-1] if text.endswith(ENTER) and text.strip() else text.strip()

    def ask(self, question: str, keys: str) -> str | None:
        """One of `keys`, or None for q. Any other answer has the question asked again."""
        while self._discard_stale_input():
            log.warning("%s", question)
            answer = self.read()
            if answer == QUIT:
                break
            if answer in list(keys):
                return answer
        return None

    def _discard_stale_input(self) -> bool:
        """Read until the keyboard is quiet. Gives False for a q, which can start nothing."""
        deadline = time.monotonic() + MAX_STALE_S
        while select.select([STDIN], [], [], max(self._typed_at + QUIET_S - time.monotonic(), 0))[
            0
        ]:
            if QUIT in self.read().split():
                return False
            if time.monotonic() > deadline:
                raise InputError(
                    f"Standard input has not paused for {MAX_STALE_S} s. The arm needs a person "
                    "who answers each question after it is shown."
                )
        return True

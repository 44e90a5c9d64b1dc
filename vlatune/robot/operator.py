"""The person at the keyboard. Each answer is one key."""

import logging
import os
import termios
import tty
from typing import Any, Self

STDIN, QUIT = 0, "q"

log = logging.getLogger("vlatune")


class Operator:
    def __init__(self, is_present: bool = True) -> None:
        self.is_present = is_present
        self._terminal: list[Any] | None = None

    def __enter__(self) -> Self:
        if self.is_present and os.isatty(STDIN):
            self._terminal = termios.tcgetattr(STDIN)
            tty.setcbreak(STDIN)
        return self

    def __exit__(self, *_: object) -> None:
        if self._terminal:
            termios.tcsetattr(STDIN, termios.TCSAFLUSH, self._terminal)

    def key(self) -> str:
        """The end of the input means that nobody is there, and so stops everything."""
        return os.read(STDIN, 1).decode("latin-1").lower().replace("\r", "\n") or QUIT

    def ask(self, question: str, keys: str) -> str | None:
        """One of `keys`, or None for q. On a terminal, what was typed earlier arms nothing."""
        if self._terminal:
            termios.tcflush(STDIN, termios.TCIFLUSH)
        log.warning("%s", question)
        while (key := self.key()) not in (*keys, QUIT):
            pass
        return None if key == QUIT else key

"""The driver's handle on the control process, which it serves with chunks and a heartbeat."""

import contextlib
import gc
import logging
import os
import signal
import subprocess
import threading
from collections.abc import Callable
from multiprocessing.connection import Pipe, wait
from typing import Any, Self

from vlatune.control.requests import InferenceRequest
from vlatune.errors import RunError
from vlatune.plugins import require_package
from vlatune.processes import start_python
from vlatune.robot.messages import BEATS_A_TICK, RobotSetup, Trial, TrialOutcome
from vlatune.robot.operator import ENTER, STDIN, Operator
from vlatune.spec import Array, Observation

SECONDS_TO_REST = 10

log = logging.getLogger("vlatune")


class ControlProcess:
    """Leaving the `with` block, or dying, brings the arm to rest."""

    def __init__(
        self, setup: RobotSetup, answer: Callable[[InferenceRequest], Array], operator: Operator
    ) -> None:
        require_package("franky-control", "A Franka", "franka")
        self._setup, self._answer, self._operator = setup, answer, operator
        self.robot = setup.robot
        self._is_closed = threading.Event()

    def __enter__(self) -> Self:
        self._link, theirs = Pipe()
        their_heart, heart = os.pipe()
        with theirs, os.fdopen(their_heart, "rb"):
            self._process = start_python("vlatune.robot.process_main", theirs.fileno(), their_heart)
        threading.Thread(target=self._beat, args=(heart,), daemon=True).start()
        try:
            self._order("connect", self._setup)
        except BaseException:
            self.__exit__()
            raise
        if not self._operator.is_present:  # connecting sets the thresholds, though nobody arms it
            log.info("%s", self.robot.safeguards)
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed.set()
        self._link.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(SECONDS_TO_REST)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    @property
    def arming_question(self) -> str:
        return f"{self.robot.safeguards} Enter: arm the robot, open its gripper and move it home."

    def look(self, prompt: str) -> tuple[Observation, str]:
        return self._order("look", prompt)[0]

    def home(self) -> bool:
        """Ask the operator to arm it, until it has got home; False if they would rather stop."""
        while self._operator.ask(f"{self.arming_question} q: stop here.", ENTER):
            if self.try_home():
                return True
        return False

    def try_home(self) -> bool:
        if obstacle := self._order("home", moves=True)[0]:
            log.warning("The arm is not home. %s If need be, guide it clear by hand.", obstacle)
        return not obstacle

    def run(self, trial: Trial) -> tuple[TrialOutcome, str | None]:
        """Also gives the key that stopped it, if one did."""
        gc.freeze()  # a collection of all that was imported would look like a frozen policy
        return self._order("run", trial, moves=True)

    def _order(self, *order: Any, moves: bool = False) -> tuple[Any, str | None]:
        key = None
        try:
            self._link.send(order)
            while True:
                listens = moves and key is None and self._operator.is_present
                if STDIN in wait([self._link, *[STDIN] * listens]):
                    key = self._operator.read()
                    self._link.send(("halt",))
                    continue
                kind, content = self._link.recv()
                if kind == "ask":
                    self._link.send(("chunks", self._answer(content)))
                elif kind == "note":
                    log.info("%s", content)
                elif isinstance(content, Exception):
                    raise content
                else:
                    return content, key
        except (EOFError, BrokenPipeError, ConnectionResetError):
            raise RunError("The control process died. The arm's own reflex will stop it.") from None

    def _beat(self, heart: int) -> None:
        os.set_blocking(heart, False)
        with contextlib.suppress(BrokenPipeError), os.fdopen(heart, "wb", buffering=0) as pipe:
            while not self._is_closed.wait(1 / self._setup.robot.rate_hz / BEATS_A_TICK):
                pipe.write(b".")  # dropped if it is full, as it is while nothing moves

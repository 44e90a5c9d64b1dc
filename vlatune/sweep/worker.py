"""The driver's handle on one worker process."""

import contextlib
import os
import pickle
import signal
import socket
import threading
from collections.abc import Sequence
from typing import Any

from vlatune.processes import start_python
from vlatune.spec import Array
from vlatune.sweep.rollout import Brief, Job, Round

START_TIMEOUTS = 3  # a first import from a cold disk takes longer than any round


class WorkerLostError(Exception):
    """The worker died, hung or raised. Its episodes must start again on a new one."""


class Worker:
    def __init__(self, brief: Brief, timeout_s: float) -> None:
        self._brief: Brief | None = brief
        self._timeout_s = timeout_s
        self._kill_lock = threading.Lock()
        self._channel, their_channel = socket.socketpair()
        self._inbox = self._channel.makefile("rb")
        their_lifeline, lifeline = os.pipe()
        self._lifeline = os.fdopen(lifeline, "wb")
        with their_channel, os.fdopen(their_lifeline, "rb"):
            self._process = start_python(
                "vlatune.sweep.worker_main", their_channel.fileno(), their_lifeline
            )

    def advance(self, answers: Sequence[Array], jobs: Sequence[Job]) -> Round:
        return self.call("advance", answers, jobs)

    def call(self, method: str, *arguments: Any) -> Any:
        """That method of the worker's `Lanes`."""
        if self._brief is not None:
            self._call(self._brief, self._timeout_s * START_TIMEOUTS)
            self._brief = None
        return self._call((method, *arguments), self._timeout_s)

    def kill(self) -> None:
        """End the process and its children. Any thread may call this, to end a call under way."""
        with self._kill_lock:
            if self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError, PermissionError):  # already dead
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()

    def close(self) -> None:
        self.kill()
        self._inbox.close()
        self._channel.close()
        self._lifeline.close()

    def _call(self, message: Any, timeout_s: float) -> Any:
        self._channel.settimeout(timeout_s)
        try:
            self._channel.sendall(pickle.dumps(message))
            reply = pickle.load(self._inbox)
        except TimeoutError:
            raise WorkerLostError(f"gave no answer for {timeout_s:g} s") from None
        except (OSError, EOFError, pickle.UnpicklingError):
            self.kill()
            status = self._process.returncode
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise WorkerLostError(f"died ({cause})") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

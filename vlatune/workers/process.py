"""The driver's handle on one worker process."""

import contextlib
import logging
import os
import pickle
import signal
import socket
import subprocess
import threading
from collections.abc import Sequence
from typing import Any

from vlatune.processes import start_python
from vlatune.runs.episodes import EpisodeJob
from vlatune.spec import Array
from vlatune.workers.rollout import WorkerConfig, WorkerReply

START_TIMEOUTS = 3  # a first import from a cold disk takes longer than any round
SECONDS_TO_CLOSE = 5.0  # after an error or Ctrl-C

log = logging.getLogger("vlatune")


class WorkerLostError(Exception):
    """The worker died, hung or raised. Its episodes must start again on a new one."""


class Worker:
    def __init__(self, worker_config: WorkerConfig, timeout_s: float) -> None:
        self._worker_config: WorkerConfig | None = worker_config
        self._timeout_s = timeout_s
        self._kill_lock = threading.Lock()
        self._has_begun = False
        self._is_stopping = False
        self._is_killed = False
        self._channel, their_channel = socket.socketpair()
        self._inbox = self._channel.makefile("rb")
        their_lifeline, lifeline = os.pipe()
        self._lifeline = os.fdopen(lifeline, "wb")
        with their_channel, os.fdopen(their_lifeline, "rb"):
            self._process = start_python(
                "vlatune.workers.process_main", their_channel.fileno(), their_lifeline
            )

    def advance(self, answers: Sequence[Array], jobs: Sequence[EpisodeJob]) -> WorkerReply:
        return self.call("advance", answers, jobs)

    def call(self, method: str, *arguments: Any) -> Any:
        """That method of the worker's `Lanes`."""
        if self._worker_config is not None:
            self._has_begun = True
            self._call(self._worker_config, self._timeout_s * START_TIMEOUTS)
            self._worker_config = None
        return self._call((method, *arguments), self._timeout_s)

    def stop(self) -> None:
        """Ask it to finish any call under way, close its environments and end. Does not wait."""
        self._is_stopping = True
        if not self._has_begun:
            self._kill()
        with contextlib.suppress(OSError):  # already dead, or closed
            self._channel.shutdown(socket.SHUT_WR)

    def end(self, seconds: float = SECONDS_TO_CLOSE) -> None:
        """Stop it, and kill it if that takes over `seconds`. This ends any call under way."""
        self.stop()
        try:
            self._process.wait(seconds)
        except subprocess.TimeoutExpired:
            log.warning("A simulator did not close in time, and was killed.")
        finally:
            self._kill()

    def close(self) -> None:
        self.end()
        self._inbox.close()
        self._channel.close()
        self._lifeline.close()

    def _kill(self) -> None:
        """The process and its children, which may have outlived it."""
        with self._kill_lock:
            if not self._is_killed:
                self._is_killed = True
                with contextlib.suppress(ProcessLookupError, PermissionError):  # already dead
                    os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()

    def _call(self, message: Any, timeout_s: float) -> Any:
        self._channel.settimeout(timeout_s)
        try:
            self._channel.sendall(pickle.dumps(message))
            reply = pickle.load(self._inbox)
        except TimeoutError:
            self._kill()
            raise WorkerLostError(f"gave no answer for {timeout_s:g} s") from None
        except (OSError, EOFError, pickle.UnpicklingError):
            if self._is_stopping:  # it may still be closing its environments
                raise WorkerLostError("was stopped") from None
            self._kill()
            status = self._process.returncode
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise WorkerLostError(f"died ({cause})") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

"""A worker's side of a Ray cluster. It is apart so that a worker's actor never imports torch."""

import contextlib
import os
import socket
from collections.abc import Sequence
from typing import Any

from vlatune.errors import InputError
from vlatune.plugins import installed_version
from vlatune.runs.episodes import EpisodeJob
from vlatune.spec import Array
from vlatune.workers.pool import SECONDS_TO_CLOSE_WHEN_DONE
from vlatune.workers.process import Worker
from vlatune.workers.rollout import WorkerConfig


def adopt(folder: str) -> None:
    """Work where the driver does, if this node has that folder, so that its paths hold."""
    with contextlib.suppress(OSError):
        os.chdir(folder)


class WorkerActor:
    """The simulator stays in a process of its own, with the same deadlines as on one machine."""

    def __init__(self, folder: str, worker_config: WorkerConfig, timeout_s: float) -> None:
        adopt(folder)
        self._worker = Worker(worker_config, timeout_s)

    def placed(self, versions: dict[str, str]) -> None:
        for package, wanted in versions.items():
            if (found := installed_version(package)) != wanted:
                raise InputError(
                    f"{socket.gethostname()} has {package} {found} and the driver has {wanted}, "
                    "so their episodes cannot be pooled. Install the same on every node."
                )

    def call(self, method: str, *arguments: Any) -> Any:
        return self._worker.call(method, *arguments)

    def close(self) -> None:
        """The driver kills this actor, and the worker with it, if that takes too long."""
        self._worker.end(SECONDS_TO_CLOSE_WHEN_DONE)

    def advance(self, answers: Sequence[Array], jobs: Sequence[EpisodeJob]) -> tuple[Any, Any]:
        requests, *rest = self._worker.advance(answers, jobs)
        return requests, rest

"""The Ray actor that hosts one worker on a node of the cluster.

This module is separate from `ray_cluster` so that a worker's actor never imports torch.

A `VectorRollout` is the loop in a worker that steps several episodes side by side.
"""

import contextlib
import os
import socket
from collections.abc import Sequence
from typing import Any

from vlatune.arrays import Array
from vlatune.errors import InputError
from vlatune.plugins import installed_version
from vlatune.runs.episodes import EpisodeJob
from vlatune.workers.pool import SECONDS_TO_CLOSE_WHEN_DONE
from vlatune.workers.process import Worker
from vlatune.workers.rollout import WorkerConfig


def enter_working_folder(folder: str) -> None:
    """Change to the main process's working folder, if this node has it, for relative paths."""
    with contextlib.suppress(OSError):
        os.chdir(folder)


class WorkerActor:
    """Forwards calls to a worker process on this node.

    The simulator keeps a process of its own, so it has the same timeouts as on a single machine.
    """

    def __init__(self, folder: str, worker_config: WorkerConfig, timeout_s: float) -> None:
        enter_working_folder(folder)
        self._worker = Worker(worker_config, timeout_s)

    def check_versions(self, versions: dict[str, str]) -> None:
        """Raise an `InputError` unless this node has exactly these versions of these packages."""
        for package, required in versions.items():
            installed = installed_version(package)
            if installed != required:
                raise InputError(
                    f"{socket.gethostname()} has {package} {installed} and the machine that runs "
                    f"this command has {required}, so their episodes cannot be pooled. Install "
                    "the same version on every node."
                )

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the worker's `VectorRollout`, and return its result."""
        return self._worker.call(method, *arguments)

    def close(self) -> None:
        """End the worker. If that takes too long, the main process kills this actor with it."""
        self._worker.end(SECONDS_TO_CLOSE_WHEN_DONE)

    def advance(self, answers: Sequence[Array], jobs: Sequence[EpisodeJob]) -> tuple[Any, Any]:
        """Step the worker's episodes, and return (its requests for chunks, the rest of its reply).

        `answers` holds the chunks for its previous requests, and `jobs` the episodes to begin. Ray
        stores the two results separately, so the requests and their images skip the main process.
        """
        reply = self._worker.advance(answers, jobs)
        return reply.requests, reply._replace(requests=[])

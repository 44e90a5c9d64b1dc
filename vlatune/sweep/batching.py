"""How the workers' requests become calls of the policy."""

import contextlib
import copy
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Protocol

import numpy as np
import torch

from vlatune.backends.base import Backend, require_finite
from vlatune.spec import Array, Observation
from vlatune.sweep.rollout import Request


class Batcher(Protocol):
    size: int  # the most rows in one call of the policy

    def answer(self, requests: Sequence[Request]) -> list[Array]:
        """Chunks [B, H, A] for each request. Every worker's thread calls this."""


def is_exact(policy: Backend) -> bool:
    """Whether an episode gives the same bits whatever else is running."""
    return torch.device(policy.device).type == "cpu" and not policy.spec.large


def batch_size(policy: Backend) -> int:
    if is_exact(policy):
        return 8 if policy.spec.cameras else 64
    return 4 if torch.device(policy.device).type == "cpu" else 32


@contextlib.contextmanager
def batching(policy: Backend) -> Iterator[Batcher]:
    """The batcher that suits `policy`, with torch set up for it."""
    if not is_exact(policy):
        yield SharedBatcher(policy)
        return
    # Threads within an operator split a batch mid-row, and the rows there round differently.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield PaddedBatcher(policy)
    finally:
        torch.set_num_threads(threads)


class PaddedBatcher:
    """For a small policy on a CPU: each worker's thread runs it, always at one batch size.

    Rounding depends on the batch size, and contact amplifies it into another outcome.
    """

    def __init__(self, policy: Backend) -> None:
        self.size = batch_size(policy)
        self._policy = policy
        self._local = threading.local()

    def answer(self, requests: Sequence[Request]) -> list[Array]:
        if not hasattr(self._local, "policy"):
            # The weights stay shared; what `encode` leaves on `self` does not.
            self._local.policy = copy.copy(self._policy)
        answers = []
        for depth, obs, noise in requests:
            count = len(obs)
            if count < self.size:
                rows = np.arange(self.size) % count
                obs, noise = obs.take(rows), noise[rows]
            padded = Request(depth, obs, noise)
            answers.append(_sample_together(self._local.policy, [padded])[0][:count])
        return answers


class SharedBatcher:
    """For a large policy or a GPU: one call at a time, on all the requests that have gathered."""

    def __init__(self, policy: Backend) -> None:
        self.size = batch_size(policy)
        self._policy = policy
        self._pending: list[tuple[Request, Future[Array]]] = []
        self._turn = threading.Lock()

    def answer(self, requests: Sequence[Request]) -> list[Array]:
        futures: list[Future[Array]] = [Future() for _ in requests]
        self._pending.extend(list(zip(requests, futures, strict=True)))
        for future in futures:
            with self._turn:
                while not future.done():
                    self._serve_oldest()
        return [future.result() for future in futures]

    def _serve_oldest(self) -> None:
        batch, rows = [], 0
        while self._pending and (rows := rows + len(self._pending[0][0].obs)) <= self.size:
            batch.append(self._pending.pop(0))
        try:
            answers = _sample_together(self._policy, [request for request, _ in batch])
        except BaseException as error:
            for _, future in batch:
                future.set_exception(error)
            raise
        for (_, future), answer in zip(batch, answers, strict=True):
            future.set_result(answer)


def _sample_together(policy: Backend, requests: Sequence[Request]) -> list[Array]:
    depths = [request.depth for request in requests for _ in request.noise]
    obs = Observation.join([request.obs for request in requests])
    noise = np.concatenate([request.noise for request in requests])
    actions = policy.draw_chunks(obs, depths, noise[:, None]).actions[:, 0]
    require_finite(actions, depths)
    return np.split(actions, np.cumsum([len(request.obs) for request in requests[:-1]], dtype=int))

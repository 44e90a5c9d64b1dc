"""The policy's thread. It serves whatever has gathered in one call, off the event loop."""

import asyncio
import contextlib
import threading
import time
from collections.abc import Sequence

import numpy as np

from vlatune.backends.base import Backend, Chunks
from vlatune.backends.batching import batch_size, pop_batch, sample_batch
from vlatune.control.requests import InferenceRequest, observations_per_batch
from vlatune.serve.metrics import Metrics

MAX_QUEUED = 256  # calls' worth of observations, each of at most one batch
MOST_LINGER_S = 0.005

Waiting = tuple[InferenceRequest, "asyncio.Future[Chunks]"]


class BusyError(Exception):
    """The queue is full."""


class Engine:
    def __init__(self, policy: Backend, metrics: Metrics) -> None:
        self._policy, self._metrics = policy, metrics
        self._pending: list[Waiting] = []
        self._arrived = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        metrics.queued.set_function(self._pending.__len__)

    async def sample(self, request: InferenceRequest) -> Chunks:
        count, most = (
            len(request.obs),
            observations_per_batch(batch_size(self._policy), request.call.K),
        )
        pieces = [request]
        if count > most:
            pieces = list(map(request.take, np.split(np.arange(count), range(most, count, most))))
        if len(self._pending) + len(pieces) > MAX_QUEUED:
            raise BusyError
        waiting = [(piece, asyncio.get_running_loop().create_future()) for piece in pieces]
        with self._arrived:
            self._pending += waiting
            self._arrived.notify()
        if len(waiting) == 1:
            return await waiting[0][1]
        parts = await asyncio.gather(*(future for _, future in waiting))
        return Chunks(*map(np.concatenate, zip(*parts, strict=True)))

    def close(self) -> None:
        with self._arrived:
            self._is_closed = True
            self._arrived.notify()

    def _serve(self) -> None:
        while True:
            with self._arrived:
                self._arrived.wait_for(lambda: self._pending or self._is_closed)
                if self._is_closed:
                    return
                batch = pop_batch(self._policy, self._pending)
            requests, futures = zip(*batch, strict=True)
            started = time.perf_counter()
            outcomes = self._outcomes(requests)
            seconds = time.perf_counter() - started
            with contextlib.suppress(RuntimeError):  # the loop has closed
                futures[0].get_loop().call_soon_threadsafe(_settle, futures, outcomes)
            self._metrics.note_call(sum(len(request.obs) for request in requests), seconds)
            self._linger(len(requests), min(seconds / 2, MOST_LINGER_S))

    def _linger(self, answered: int, seconds: float) -> None:
        """Let those just answered ask again, or busy clients split into halves that take turns."""
        with self._arrived:
            enough = min(len(self._pending) + answered, batch_size(self._policy))
            if enough > 1:
                self._arrived.wait_for(lambda: len(self._pending) >= enough, seconds)

    def _outcomes(self, requests: Sequence[InferenceRequest]) -> Sequence[Chunks | Exception]:
        """If a batch fails, each is tried alone, so that a bad request costs only its sender."""
        try:
            return sample_batch(self._policy, requests)
        except Exception as error:
            if len(requests) == 1:
                return [error]
        return [self._outcomes([request])[0] for request in requests]


def _settle(
    futures: Sequence["asyncio.Future[Chunks]"], outcomes: Sequence[Chunks | Exception]
) -> None:
    for future, outcome in zip(futures, outcomes, strict=True):
        if future.done():  # cancelled
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

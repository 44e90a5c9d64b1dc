"""Run the policy on its own thread, batching the requests that arrive while it is busy."""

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

MAX_QUEUED = 256  # requests, after each has been split to fit in one batch
MAX_BATCH_WAIT_S = 0.005


class BusyError(Exception):
    """The queue of requests is full."""


class Engine:
    """A queue of requests, and the thread that serves it so that the event loop never blocks."""

    def __init__(self, policy: Backend, metrics: Metrics) -> None:
        self._policy = policy
        self._metrics = metrics
        self._queue: list[tuple[InferenceRequest, asyncio.Future[Chunks]]] = []
        self._queue_changed = threading.Condition()
        self._is_closed = False
        self._thread = threading.Thread(target=self._serve_batches, daemon=True)
        self._thread.start()
        metrics.queued.set_function(self._queue.__len__)

    async def sample(self, request: InferenceRequest) -> Chunks:
        """Queue `request` and return its chunks. Raise a BusyError if the queue is full."""
        pieces = self._split_into_batches(request)
        if len(self._queue) + len(pieces) > MAX_QUEUED:
            raise BusyError
        loop = asyncio.get_running_loop()
        futures: list[asyncio.Future[Chunks]] = [loop.create_future() for _ in pieces]
        with self._queue_changed:
            self._queue.extend(zip(pieces, futures, strict=True))
            self._queue_changed.notify()
        if len(futures) == 1:
            return await futures[0]
        results = await asyncio.gather(*futures)
        arrays_by_field = zip(*results, strict=True)
        return Chunks._make(np.concatenate(arrays) for arrays in arrays_by_field)

    def close(self) -> None:
        """Tell the thread to exit after its current batch. Queued requests get no answer."""
        with self._queue_changed:
            self._is_closed = True
            self._queue_changed.notify()

    def _split_into_batches(self, request: InferenceRequest) -> list[InferenceRequest]:
        """Split a request into consecutive pieces that each fit in one batch."""
        rows = len(request.obs)
        max_rows = observations_per_batch(batch_size(self._policy), request.batch_key.K)
        if rows <= max_rows:
            return [request]
        return [
            request.take(np.arange(start, min(start + max_rows, rows)))
            for start in range(0, rows, max_rows)
        ]

    def _serve_batches(self) -> None:
        """Run one batch from the queue after another, until the engine is closed."""
        while True:
            with self._queue_changed:
                self._queue_changed.wait_for(lambda: self._queue or self._is_closed)
                if self._is_closed:
                    return
                batch = pop_batch(self._policy, self._queue)
            requests, futures = zip(*batch, strict=True)
            started = time.perf_counter()
            outcomes = self._run_batch(requests)
            seconds = time.perf_counter() - started
            loop = futures[0].get_loop()
            with contextlib.suppress(RuntimeError):  # the event loop has closed
                loop.call_soon_threadsafe(_resolve_futures, futures, outcomes)
            self._metrics.record_batch(sum(len(request.obs) for request in requests), seconds)
            # Wait for at most half as long as the call took, so that a fast policy stays fast.
            self._wait_for_answered_clients(len(requests), min(seconds / 2, MAX_BATCH_WAIT_S))

    def _wait_for_answered_clients(self, client_count: int, timeout_s: float) -> None:
        """Wait briefly for the next requests of the clients that were just answered.

        Otherwise busy clients settle into two half-size batches that take turns.
        """
        with self._queue_changed:
            expected = min(len(self._queue) + client_count, batch_size(self._policy))
            if expected > 1:
                self._queue_changed.wait_for(lambda: len(self._queue) >= expected, timeout_s)

    def _run_batch(self, requests: Sequence[InferenceRequest]) -> Sequence[Chunks | Exception]:
        """Return each request's chunks, or the exception that it caused.

        If the batch fails, each request is run alone, so that a bad one affects only its sender.
        """
        try:
            return sample_batch(self._policy, requests)
        except Exception as error:
            if len(requests) == 1:
                return [error]
        outcomes: list[Chunks | Exception] = []
        for request in requests:
            outcomes.extend(self._run_batch([request]))
        return outcomes


def _resolve_futures(
    futures: Sequence[asyncio.Future[Chunks]], outcomes: Sequence[Chunks | Exception]
) -> None:
    """Give each future its result or its exception. This must run on the event loop."""
    for future, outcome in zip(futures, outcomes, strict=True):
        if future.done():  # the request was canceled
            continue
        if isinstance(outcome, Exception):
            future.set_exception(outcome)
        else:
            future.set_result(outcome)

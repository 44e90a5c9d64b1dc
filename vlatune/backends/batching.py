"""How requests become calls of the policy, in a sweep and in the server alike."""

import contextlib
import copy
import itertools
import threading
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol, TypeVar

import numpy as np
import torch

from vlatune.backends.base import Backend, Chunks, require_finite
from vlatune.control.requests import InferenceRequest, observations_per_batch
from vlatune.flow.guidance import RtcTarget
from vlatune.spec import Array, Observation

GPU_BATCH = 32

Ticket = TypeVar("Ticket")


class Batcher(Protocol):
    size: int  # the most chunks in one call of the policy, unless one observation asks for more

    def answer(self, requests: Sequence[InferenceRequest]) -> list[Array]:
        """Chunks [B, K, H, A] for each request. Every worker's thread calls this."""


def is_batch_invariant(policy: Backend) -> bool:
    """Whether an episode gives the same bits whatever else is running."""
    return policy.device_kind() == "cpu" and not policy.spec.large and not policy.batch


def batch_size(policy: Backend) -> int:
    if is_batch_invariant(policy):
        return 8 if policy.spec.cameras else 64
    return policy.batch or (4 if policy.device_kind() == "cpu" else GPU_BATCH)


@contextlib.contextmanager
def open_batcher(policy: Backend) -> Iterator[Batcher]:
    """The batcher that suits `policy`, with torch set up for it."""
    if not is_batch_invariant(policy):
        with ThreadPoolExecutor(1) as thread:
            yield SharedBatcher(policy, thread)
        return
    # Threads within an operator split a batch mid-row, and the rows there round differently.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield PaddedBatcher(policy)
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def single_robot_batching(policy: Backend) -> Iterator[None]:
    """No batch above 1 will be asked for, so none is warmed up."""
    with open_batcher(policy):
        policy.batch, usual = 1, policy.batch
        try:
            yield
        finally:
            policy.batch = usual


class PaddedBatcher:
    """For a small policy on a CPU: each worker's thread runs it."""

    def __init__(self, policy: Backend) -> None:
        self.size = batch_size(policy)
        self._policy = policy
        self._local = threading.local()

    def answer(self, requests: Sequence[InferenceRequest]) -> list[Array]:
        if not hasattr(self._local, "policy"):
            # The weights stay shared; what `encode` leaves on `self` does not.
            self._local.policy = copy.copy(self._policy)
        policy = self._local.policy
        return [sample_batch(policy, [one])[0].actions for one in _repeatably(requests)]


class SharedBatcher:
    """For a large policy or a GPU: one call at a time, on all the requests that have gathered.

    All calls run on one `thread`, since cuBLAS keeps GPU memory for each thread that has used it.
    """

    def __init__(self, policy: Backend, thread: ThreadPoolExecutor) -> None:
        self.size = batch_size(policy)
        self._policy = policy
        self._thread = thread
        self._pending: list[tuple[InferenceRequest, Future[Array]]] = []

    def answer(self, requests: Sequence[InferenceRequest]) -> list[Array]:
        futures: list[Future[Array]] = [Future() for _ in requests]
        self._pending.extend(list(zip(_repeatably(requests), futures, strict=True)))
        for future in futures:
            self._thread.submit(self._serve_until_done, future).result()
        return [future.result() for future in futures]

    def _serve_until_done(self, wanted: Future[Array]) -> None:
        while not wanted.done():
            requests, futures = zip(*pop_batch(self._policy, self._pending), strict=True)
            try:
                answers = sample_batch(self._policy, requests)
            except BaseException as error:
                for future in futures:
                    future.set_exception(error)
            else:
                for future, answer in zip(futures, answers, strict=True):
                    future.set_result(answer.actions)


def pop_batch(
    policy: Backend, pending: list[tuple[InferenceRequest, Ticket]]
) -> list[tuple[InferenceRequest, Ticket]]:
    """The oldest request, and the others that fit one call with it. Others may append meanwhile."""
    oldest = pending[0][0]
    kind, room = _kind(policy, oldest), observations_per_batch(batch_size(policy), oldest.call.K)
    places: list[int] = []
    for place, (request, _) in enumerate(pending[:]):
        if not places or (len(request.obs) <= room and _kind(policy, request) == kind):
            places.append(place)
            room -= len(request.obs)
    return [pending.pop(place) for place in reversed(places)][::-1]


def sample_batch(policy: Backend, requests: Sequence[InferenceRequest]) -> list[Chunks]:
    """One call of the policy, for requests of one kind."""
    solver_configs = [request.solver_config for request in requests for _ in request.noise]
    count, batch = len(solver_configs), _joined(requests)
    if _is_padded(policy, batch) and count < (
        rows := observations_per_batch(batch_size(policy), batch.call.K)
    ):
        batch, solver_configs = batch.take(np.arange(rows) % count), [batch.solver_config] * rows
    chunks = policy.draw_chunks(batch.obs, solver_configs, batch.noise, batch.rtc_target)
    require_finite(chunks.actions[:count], solver_configs)
    edges = itertools.accumulate((len(request.obs) for request in requests), initial=0)
    return [Chunks(*(part[a:b] for part in chunks)) for a, b in itertools.pairwise(edges)]


def _repeatably(requests: Sequence[InferenceRequest]) -> list[InferenceRequest]:
    return [request._replace(deterministic=True) for request in requests]


def _is_padded(policy: Backend, request: InferenceRequest) -> bool:
    """Rounding depends on the batch's size, and contact amplifies it into another outcome."""
    return request.deterministic and (
        is_batch_invariant(policy) or policy.is_batch_invariant_server
    )


def _kind(policy: Backend, request: InferenceRequest) -> Hashable:
    """Equal for requests that can share a call. Depths can, unless that would change its size."""
    solver_config, *rest = request.call
    return solver_config if _is_padded(policy, request) else None, *rest, request.obs.shapes()


def _joined(requests: Sequence[InferenceRequest]) -> InferenceRequest:
    if len(requests) == 1:
        return requests[0]
    _, parts, noises, rtc_targets, _ = zip(*requests, strict=True)
    rtc_target = rtc_targets[0] and RtcTarget(*map(np.concatenate, zip(*rtc_targets, strict=True)))
    return requests[0]._replace(
        obs=Observation.join(parts), noise=np.concatenate(noises), rtc_target=rtc_target
    )

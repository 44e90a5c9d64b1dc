"""Decides where a run's simulators and policy calls execute, and how many workers to start.

A slot is a numbered place in the worker pool, which holds one worker at a time. An environment's
`lanes` is the number of episodes that one worker runs side by side. A batch-invariant policy is a
small one on a CPU, which each worker's thread calls for itself.
"""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from vlatune.backends import gpu_memory
from vlatune.backends.base import Backend
from vlatune.backends.batching import Batcher, is_batch_invariant, open_batcher
from vlatune.envs.base import EnvSpec
from vlatune.machine import available_cores, available_memory_bytes
from vlatune.workers.pool import WorkerHandle, WorkerPool
from vlatune.workers.process import Worker
from vlatune.workers.rollout import WorkerConfig

MAX_POLICY_THREADS = 8  # Per process. More threads than this mostly wait for the GIL.


class Executor(NamedTuple):
    """The computing resources of a run: this machine, or a Ray cluster."""

    batcher: Batcher  # Runs the policy on the workers' requests.
    spawn_worker: Callable[[int], WorkerHandle]  # Starts the worker for a slot, counted from 0.
    slots: int  # The most workers that the hardware runs well.
    cores: int
    policy_copies: int  # The number of policy calls that can compute at the same time.

    def pool(self, env: EnvSpec, requested_workers: int | None, episodes: int) -> WorkerPool:
        """Return a pool of the requested size, or of as many workers as can fill their batches."""
        episodes_per_worker = min(env.lanes, self.batcher.size)
        default_workers = min(self.slots, math.ceil(episodes / episodes_per_worker))
        return WorkerPool(self.spawn_worker, max(requested_workers or default_workers, 1))


def workers_per_core(policy: Backend | None) -> int:
    """Return 2 if the policy runs off the CPU, and otherwise 1.

    While one simulator waits for the GPU to compute its chunk, a second can use the core.
    """
    return 1 if policy is None or policy.device_kind() == "cpu" else 2


def max_workers_for(policy: Backend | None, env: EnvSpec, cores: int, free_bytes: float) -> int:
    """Return the most workers that run well on a machine with these cores and this free memory."""
    if policy and is_batch_invariant(policy) and env.lanes > 1:
        cores = min(cores, MAX_POLICY_THREADS)  # Such a policy computes in the workers' threads.
    limit_by_cores = cores * workers_per_core(policy)
    return min(limit_by_cores, _workers_that_fit(free_bytes, env.worker_gb), env.most_workers)


def max_local_workers(policy: Backend | None, env: EnvSpec) -> int:
    """Return `max_workers_for` this machine, limited also by the GPU memory the policy leaves."""
    workers = max_workers_for(policy, env, available_cores(), available_memory_bytes())
    if policy is None or policy.device_kind() != "cuda":
        return workers
    gpu_gb_per_worker = env.worker_gpu_gb
    if gpu_memory.shares_host_memory(policy.device):
        gpu_gb_per_worker += env.worker_gb
    if not gpu_gb_per_worker:
        return workers
    free_gpu_bytes = gpu_memory.free_bytes(policy.device) - policy.batch_gpu_bytes
    return min(workers, _workers_that_fit(free_gpu_bytes, gpu_gb_per_worker))


def concurrent_policy_calls(policy: Backend, cores: int) -> int:
    """Return how many calls one loaded policy can compute at once on a machine with `cores`."""
    return min(cores, MAX_POLICY_THREADS) if is_batch_invariant(policy) else 1


@contextlib.contextmanager
def local_executor(
    policy: Backend, env: EnvSpec, worker_config: WorkerConfig
) -> Iterator[Executor]:
    """Yield an executor that runs the policy in this process and the workers on this machine."""
    cores = available_cores()
    with open_batcher(policy) as batcher:
        yield Executor(
            batcher=batcher,
            spawn_worker=lambda _slot: Worker(worker_config, env.timeout_s),
            slots=max_local_workers(policy, env),
            cores=cores,
            policy_copies=concurrent_policy_calls(policy, cores),
        )


def _workers_that_fit(free_bytes: float, gb_per_worker: float) -> int:
    """Return how many workers fit in this much memory, but at least 1."""
    return max(int(free_bytes / 1e9 / gb_per_worker), 1)

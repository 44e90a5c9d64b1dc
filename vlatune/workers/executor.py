"""Where a run's simulators and policy calls go: this machine, or a cluster."""

import contextlib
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

MAX_POLICY_THREADS = 8  # past this they mostly wait for the GIL


class Executor(NamedTuple):
    batcher: Batcher
    spawn_worker: Callable[[int], WorkerHandle]  # for a seat, counted from 0
    slots: int  # the workers that suit it
    cores: int
    policy_copies: int  # that can compute at once

    def pool(self, env: EnvSpec, asked: int | None, episodes: int) -> WorkerPool:
        """The workers `asked` for, or as many as `episodes` can keep in full batches."""
        suitable = min(self.slots, -(-episodes // min(env.lanes, self.batcher.size)))
        return WorkerPool(self.spawn_worker, max(asked or suitable, 1))


def workers_per_core(policy: Backend | None) -> int:
    """Beside a GPU, a second simulator steps while the first waits for its chunk."""
    return 1 if policy is None or policy.device_kind() == "cpu" else 2


def max_workers_for(policy: Backend | None, env: EnvSpec, cores: int, free_bytes: float) -> int:
    """The workers that suit one machine."""
    if policy and is_batch_invariant(policy) and env.lanes > 1:
        cores = min(cores, MAX_POLICY_THREADS)
    room = max(int(free_bytes / 1e9 / env.worker_gb), 1)
    return min(cores * workers_per_core(policy), room, env.most_workers)


def max_local_workers(policy: Backend | None, env: EnvSpec) -> int:
    """As `max_workers_for`, but no more than fit in GPU memory beside the policy's batches."""
    host_bytes = available_memory_bytes()
    if policy is None or policy.device_kind() != "cuda":
        return max_workers_for(policy, env, available_cores(), host_bytes)
    gpu_bytes = gpu_memory.free_bytes(policy.device) - policy.batch_gpu_bytes
    gpu_gb_each = env.worker_gpu_gb
    if gpu_memory.shares_host_memory(policy.device):
        gpu_gb_each += env.worker_gb
    slots = max_workers_for(policy, env, available_cores(), host_bytes)
    return min(slots, max(int(gpu_bytes / 1e9 / gpu_gb_each), 1)) if gpu_gb_each else slots


@contextlib.contextmanager
def local_executor(
    policy: Backend, env: EnvSpec, worker_config: WorkerConfig
) -> Iterator[Executor]:
    cores = available_cores()
    with open_batcher(policy) as batcher:
        copies = min(cores, MAX_POLICY_THREADS) if is_batch_invariant(policy) else 1
        yield Executor(
            batcher,
            lambda _: Worker(worker_config, env.timeout_s),
            max_local_workers(policy, env),
            cores,
            copies,
        )

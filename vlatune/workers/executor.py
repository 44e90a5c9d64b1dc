"""Where a run's simulators and policy calls go: this machine, or a cluster."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from vlatune.backends import gpu_memory
from vlatune.backends.base import Backend
from vlatune.backends.batching import Batcher, batching, is_exact
from vlatune.envs.base import EnvSpec
from vlatune.machine import cores_here, free_bytes_here
from vlatune.workers.pool import Crew, Hand
from vlatune.workers.process import Worker
from vlatune.workers.rollout import Brief

MAX_POLICY_THREADS = 8  # past this they mostly wait for the GIL


class Site(NamedTuple):
    batcher: Batcher
    hire: Callable[[int], Hand]  # for a seat, counted from 0
    seats: int  # the workers that suit it
    cores: int
    policy_copies: int  # that can compute at once

    def crew(self, env: EnvSpec, asked: int | None, episodes: int) -> Crew:
        """The workers `asked` for, or as many as `episodes` can keep in full batches."""
        suitable = min(self.seats, -(-episodes // min(env.lanes, self.batcher.size)))
        return Crew(self.hire, max(asked or suitable, 1))


def workers_a_core(policy: Backend | None) -> int:
    """Beside a GPU, a second simulator steps while the first waits for its chunk."""
    return 1 if policy is None or policy.device_kind() == "cpu" else 2


def seats_for(policy: Backend | None, env: EnvSpec, cores: int, free_bytes: float) -> int:
    """The workers that suit one machine."""
    if policy and is_exact(policy) and env.lanes > 1:
        cores = min(cores, MAX_POLICY_THREADS)
    room = max(int(free_bytes / 1e9 / env.worker_gb), 1)
    return min(cores * workers_a_core(policy), room, env.most_workers)


def seats_here(policy: Backend | None, env: EnvSpec) -> int:
    """As `seats_for`, and no more than fit in the GPU's memory beside the policy's batches."""
    host_bytes = free_bytes_here()
    if policy is None or policy.device_kind() != "cuda":
        return seats_for(policy, env, cores_here(), host_bytes)
    gpu_bytes = gpu_memory.free_bytes(policy.device) - policy.batch_gpu_bytes
    gpu_gb_each = env.worker_gpu_gb
    if gpu_memory.shares_host_memory(policy.device):
        gpu_gb_each += env.worker_gb
    seats = seats_for(policy, env, cores_here(), host_bytes)
    return min(seats, max(int(gpu_bytes / 1e9 / gpu_gb_each), 1)) if gpu_gb_each else seats


@contextlib.contextmanager
def this_machine(policy: Backend, env: EnvSpec, brief: Brief) -> Iterator[Site]:
    cores = cores_here()
    with batching(policy) as batcher:
        copies = min(cores, MAX_POLICY_THREADS) if is_exact(policy) else 1
        yield Site(
            batcher, lambda _: Worker(brief, env.timeout_s), seats_here(policy, env), cores, copies
        )

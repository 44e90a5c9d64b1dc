"""`--ray`: the same workers as Ray actors, and a replica of the policy on each GPU.

Observations go straight from a worker to a replica. Only chunks and records reach the driver.
"""

import contextlib
import itertools
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from vlatune.backends.base import Backend
from vlatune.backends.batching import is_batch_invariant, open_batcher
from vlatune.envs.base import EnvSpec
from vlatune.errors import InputError, RunError
from vlatune.plugins import installed_version, require_package
from vlatune.runs.episodes import EpisodeJob
from vlatune.spec import Array
from vlatune.workers.executor import MAX_POLICY_THREADS, Executor, max_workers_for, workers_per_core
from vlatune.workers.pool import MAX_WORKERS, NodeLostError
from vlatune.workers.process import SECONDS_TO_CLOSE, WorkerLostError
from vlatune.workers.ray_actors import WorkerActor, adopt
from vlatune.workers.rollout import WorkerConfig, WorkerReply

require_package("ray", "--ray", "ray")
import ray  # noqa: E402
from ray.exceptions import RayError, RayTaskError  # noqa: E402
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy  # noqa: E402

SECONDS_TO_BE_PLACED = 120  # longer means that other jobs hold the node's resources

log = logging.getLogger("vlatune")


class Replica:
    def __init__(self, folder: str, load: Callable[[], Backend]) -> None:
        self._folder, self._load, self._stack = folder, load, contextlib.ExitStack()

    def placed(self) -> None:
        pass

    def start(self, checkpoint_hash: str) -> None:
        adopt(self._folder)
        policy = self._load()
        if policy.checkpoint_hash() != checkpoint_hash:
            raise InputError(
                f"The model's files on {socket.gethostname()} differ from the driver's."
            )
        self._batcher = self._stack.enter_context(open_batcher(policy))

    def answer(self, requests: Any) -> list[Array]:
        return self._batcher.answer(requests)


class Replicas:
    """A `Batcher`. Each worker's thread keeps to one replica, for as long as that lives."""

    def __init__(self, size: int, actors: list[Any]) -> None:
        self.size, self._actors = size, actors
        self._turns, self._local = itertools.count(), threading.local()

    def answer(self, requests: Any) -> list[Array]:
        while living := list(self._actors):
            if getattr(self._local, "actor", None) not in living:
                self._local.actor = living[next(self._turns) % len(living)]
            try:
                return _get(self._local.actor.answer.remote(requests))
            except ray.exceptions.RayActorError:
                with contextlib.suppress(ValueError):  # another thread saw it first
                    self._actors.remove(self._local.actor)
                    log.warning("A replica of the policy was lost. %d remain.", len(self._actors))
            except RayError as error:
                raise WorkerLostError(f"lost its observations ({type(error).__name__})") from None
        raise RunError("Every replica of the policy was lost. The same command resumes.")


class RemoteWorker:
    def __init__(self, actor: Any, versions: dict[str, str]) -> None:
        self._actor, self._placement = actor, actor.placed.remote(versions)
        self._closing: Any = None

    def call(self, method: str, *arguments: Any) -> Any:
        return self._wait(self._actor.call.remote(method, *arguments))

    def advance(self, answers: Sequence[Array], jobs: Sequence[EpisodeJob]) -> WorkerReply:
        requests, rest = self._actor.advance.options(num_returns=2).remote(answers, jobs)
        return WorkerReply(requests, *self._wait(rest))

    def stop(self) -> None:
        if self._closing is None:
            self._closing = self._actor.close.remote()

    def end(self, seconds: float) -> None:
        self.stop()
        try:
            ray.wait([self._closing], timeout=seconds)
        finally:
            ray.kill(self._actor)

    def close(self) -> None:
        self.end(SECONDS_TO_CLOSE)

    def _wait(self, reply: Any) -> Any:
        try:
            if self._placement:
                _get(self._placement, SECONDS_TO_BE_PLACED)
                self._placement = None
            return _get(reply)
        except RayError as error:
            raise NodeLostError(f"lost its place in the cluster ({type(error).__name__})") from None


@contextlib.contextmanager
def ray_executor(
    address: str,
    policy: Backend,
    env: EnvSpec,
    worker_config: WorkerConfig,
    load: Callable[[], Backend],
) -> Iterator[Executor]:
    """`load` gives the policy in another process. Every node needs the driver's files."""
    folder = str(Path.cwd())
    versions = {name: installed_version(name) for name in ("vlatune", *env.packages)}
    with _connected(address), contextlib.ExitStack() as stack:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        cores = {node["NodeID"]: int(node["Resources"].get("CPU", 0)) for node in nodes}
        room = [
            [node["NodeID"]] * max_workers_for(policy, env, count, node["Resources"]["memory"])
            for node in nodes
            if (count := cores[node["NodeID"]])
        ]
        slots = [node for row in itertools.zip_longest(*room) for node in row if node]
        if not slots:
            raise InputError(f"The Ray cluster at {address} offers no CPU for the simulators.")
        homes, gpus = _replica_homes(policy, nodes)
        replicas = [
            _actor(Replica, node, num_cpus=0, num_gpus=gpus, max_concurrency=MAX_WORKERS).remote(
                folder, load
            )
            for node in homes
        ]
        for replica in replicas:
            stack.callback(ray.kill, replica)
        _start(replicas, policy.checkpoint_hash())

        def spawn_worker(slot: int) -> RemoteWorker:
            share = (
                1 / workers_per_core(policy) if slot < len(slots) else 0
            )  # --workers asked for it
            actor = _actor(WorkerActor, slots[slot % len(slots)], num_cpus=share)
            return RemoteWorker(actor.remote(folder, worker_config, env.timeout_s), versions)

        log.info("  on %d nodes, with %d replicas of the policy", len(nodes), len(replicas))
        threads = sum(min(count, MAX_POLICY_THREADS) for count in cores.values())
        copies = threads if is_batch_invariant(policy) else len(replicas)
        yield Executor(
            Replicas(worker_config.batch, replicas),
            spawn_worker,
            len(slots),
            sum(cores.values()),
            copies,
        )


def _replica_homes(policy: Backend, nodes: Sequence[Any]) -> tuple[list[str], int]:
    """The node of each replica, and the GPUs that one takes."""
    gpus = [node["NodeID"] for node in nodes for _ in range(int(node["Resources"].get("GPU", 0)))]
    if torch.device(policy.device).type == "cpu":
        return [node["NodeID"] for node in nodes if node["Resources"].get("CPU")], 0
    if not gpus:
        raise InputError(
            "The policy is on a GPU, and the Ray cluster offers none. Add --device cpu."
        )
    return gpus, 1


def _start(replicas: Sequence[Any], checkpoint_hash: str) -> None:
    try:
        _get([replica.placed.remote() for replica in replicas], SECONDS_TO_BE_PLACED)
        _get([replica.start.remote(checkpoint_hash) for replica in replicas])
    except RayError as error:
        raise RunError(
            f"Ray could not start the policy on every node: {str(error).strip():.500} Each needs "
            "this vlatune installed, and its GPUs free."
        ) from None


def _actor(kind: type, node: str, **resources: Any) -> Any:
    pinned = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(kind).options(scheduling_strategy=pinned, **resources)


def _get(reply: Any, timeout_s: float | None = None) -> Any:
    """Raises what the actor raised, without Ray's wrapping."""
    try:
        return ray.get(reply, timeout=timeout_s)
    except RayTaskError as error:
        raise error.cause from None


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    if ray.is_initialized():  # the caller's own connection
        yield
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        if address != "auto":  # Ray would try for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        # A simulator has no GPU of its own, and may still render on one.
        variables = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
        ray.init(address, runtime_env={"env_vars": variables}, logging_level="error")
    except (OSError, OverflowError, ValueError) as error:
        raise InputError(
            f"No Ray cluster answers at {address!r} ({error!s:.200}). Give --ray the HOST:PORT "
            "that `ray start --head` printed, or auto."
        ) from None
    except RayError as error:  # such as a missing token
        raise InputError(f"The Ray cluster at {address} refused: {error!s:.500}") from None
    try:
        yield
    finally:
        ray.shutdown()

"""Runs a sweep on a Ray cluster (`--ray`), with workers as actors and a policy replica per GPU.

A policy on the CPU gets one replica per node. Observations go straight from a worker to a replica.
Only action chunks and finished episodes pass through the main process.

A slot is a numbered place in the worker pool, which holds one worker at a time. A `VectorRollout`
is the loop in a worker that steps several episodes side by side.
"""

import contextlib
import itertools
import logging
import os
import socket
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from vlatune.arrays import Array
from vlatune.backends.base import Backend
from vlatune.backends.batching import open_batcher
from vlatune.envs.base import EnvSpec
from vlatune.errors import InputError, RunError
from vlatune.plugins import installed_version, require_package
from vlatune.runs.episodes import EpisodeJob
from vlatune.workers.executor import (
    Executor,
    concurrent_policy_calls,
    max_workers_for,
    workers_per_core,
)
from vlatune.workers.pool import MAX_WORKERS, NodeLostError
from vlatune.workers.process import SECONDS_TO_CLOSE, WorkerLostError
from vlatune.workers.ray_actors import WorkerActor, enter_working_folder
from vlatune.workers.rollout import WorkerConfig, WorkerReply

require_package("ray", "--ray", "ray")
import ray  # noqa: E402
from ray.exceptions import RayError, RayTaskError  # noqa: E402
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy  # noqa: E402

# An actor that Ray has not scheduled by then is waiting for resources that other jobs hold.
SCHEDULING_TIMEOUT_S = 120

Node = Mapping[str, Any]  # An entry of `ray.nodes()`.

log = logging.getLogger("vlatune")


class PolicyReplica:
    """A Ray actor that loads its own copy of the policy, and answers the workers' requests."""

    def __init__(self, folder: str, load_policy: Callable[[], Backend]) -> None:
        self._folder = folder
        self._load_policy = load_policy
        self._stack = contextlib.ExitStack()

    def ping(self) -> None:
        """Do nothing. A reply shows that Ray has scheduled this actor."""

    def start(self, checkpoint_hash: str) -> None:
        """Load the policy, and check that it is the same checkpoint as the main process's."""
        enter_working_folder(self._folder)
        policy = self._load_policy()
        if policy.checkpoint_hash() != checkpoint_hash:
            raise InputError(
                f"The model's files on {socket.gethostname()} differ from those on the machine "
                "that runs this command. Copy the same files to every node."
            )
        self._batcher = self._stack.enter_context(open_batcher(policy))

    def answer(self, requests: Any) -> list[Array]:
        """Return the action chunks for each of a worker's requests."""
        return self._batcher.answer(requests)


class ReplicaBatcher:
    """A `Batcher` that forwards requests to the policy replicas.

    The workers' threads are assigned to replicas round-robin. Each keeps its replica until it dies.
    """

    def __init__(self, size: int, replicas: list[Any]) -> None:
        self.size = size
        self._replicas = replicas
        self._assignments = itertools.count()
        self._thread_state = threading.local()

    def answer(self, requests: Any) -> list[Array]:
        """Return the action chunks for `requests`, a Ray reference to a worker's requests."""
        while live_replicas := list(self._replicas):
            replica: Any = getattr(self._thread_state, "replica", None)
            if replica not in live_replicas:
                replica = live_replicas[next(self._assignments) % len(live_replicas)]
                self._thread_state.replica = replica
            try:
                return _get(replica.answer.remote(requests))
            except ray.exceptions.RayActorError:
                with contextlib.suppress(ValueError):  # Another thread has already removed it.
                    self._replicas.remove(replica)
                    remaining = len(self._replicas)
                    log.warning("A replica of the policy was lost. %d remain.", remaining)
            except RayError as error:
                raise WorkerLostError(f"lost its observations ({type(error).__name__})") from None
        raise RunError("Every replica of the policy was lost. Run the same command to resume.")


class RemoteWorker:
    """A `WorkerHandle` for a `WorkerActor`, whose node must have these package `versions`."""

    def __init__(self, actor: Any, versions: dict[str, str]) -> None:
        self._actor = actor
        self._pending_version_check = actor.check_versions.remote(versions)
        self._pending_close: Any = None

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the worker's `VectorRollout`, and return its result."""
        return self._wait_for(self._actor.call.remote(method, *arguments))

    def advance(self, answers: Sequence[Array], jobs: Sequence[EpisodeJob]) -> WorkerReply:
        """Give the worker chunks and new episodes, and step it until it needs more chunks.

        The reply's `requests` is a Ray reference, not a list.
        """
        requests, reply = self._actor.advance.options(num_returns=2).remote(answers, jobs)
        return self._wait_for(reply)._replace(requests=requests)

    def stop(self) -> None:
        """Ask the worker to close its environments and exit, without waiting for it."""
        if self._pending_close is None:
            self._pending_close = self._actor.close.remote()

    def end(self, seconds: float) -> None:
        """Stop the worker, wait up to `seconds` for it, and then kill its actor."""
        self.stop()
        try:
            ray.wait([self._pending_close], timeout=seconds)
        finally:
            ray.kill(self._actor)

    def close(self) -> None:
        """End the worker."""
        self.end(SECONDS_TO_CLOSE)

    def _wait_for(self, reference: Any) -> Any:
        """Return the result of a call to the actor, or raise `NodeLostError` if Ray lost it."""
        try:
            if self._pending_version_check:
                _get(self._pending_version_check, SCHEDULING_TIMEOUT_S)
                self._pending_version_check = None
            return _get(reference)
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
    """Yield an executor that runs the workers and the policy on the Ray cluster at `address`.

    Each replica calls `load` to get its copy of `policy`, so every node needs the model's files.
    """
    folder = str(Path.cwd())
    versions = {name: installed_version(name) for name in ("vlatune", *env.packages)}
    with _connected(address), contextlib.ExitStack() as stack:
        nodes = [node for node in ray.nodes() if node["Alive"]]
        slot_nodes = _node_of_each_slot(policy, env, nodes)
        if not slot_nodes:
            raise InputError(f"The Ray cluster at {address} offers no CPU for the simulators.")
        replica_nodes, gpus_per_replica = _node_of_each_replica(policy, nodes)
        replicas = []
        for node in replica_nodes:
            replica_class = _actor_class_on(
                node,
                PolicyReplica,
                num_cpus=0,
                num_gpus=gpus_per_replica,
                max_concurrency=MAX_WORKERS,
            )
            replica = replica_class.remote(folder, load)
            stack.callback(ray.kill, replica)
            replicas.append(replica)
        _start_replicas(replicas, policy.checkpoint_hash())

        def spawn_worker(slot: int) -> RemoteWorker:
            # --workers may ask for more workers than fit. The extra ones reserve no CPU.
            cpus = 1 / workers_per_core(policy) if slot < len(slot_nodes) else 0
            node = slot_nodes[slot % len(slot_nodes)]
            actor_class = _actor_class_on(node, WorkerActor, num_cpus=cpus)
            return RemoteWorker(actor_class.remote(folder, worker_config, env.timeout_s), versions)

        log.info("  on %d nodes, with %d replicas of the policy", len(nodes), len(replicas))
        policy_copies = sum(
            concurrent_policy_calls(policy, _resource_count(node, "CPU")) for node in replica_nodes
        )
        yield Executor(
            batcher=ReplicaBatcher(worker_config.batch, replicas),
            spawn_worker=spawn_worker,
            slots=len(slot_nodes),
            cores=sum(_resource_count(node, "CPU") for node in nodes),
            policy_copies=policy_copies,
        )


def _resource_count(node: Node, resource: str) -> int:
    """Return how many of `resource`, "CPU" or "GPU", the node offers."""
    return int(node["Resources"].get(resource, 0))


def _node_of_each_slot(policy: Backend, env: EnvSpec, nodes: Sequence[Node]) -> list[Node]:
    """Return a node for each worker that fits, interleaved so that a small pool uses every node."""
    slots_by_node = []
    for node in nodes:
        cores = _resource_count(node, "CPU")
        if cores:
            workers = max_workers_for(policy, env, cores, node["Resources"]["memory"])
            slots_by_node.append([node] * workers)
    interleaved = itertools.chain.from_iterable(itertools.zip_longest(*slots_by_node))
    return [node for node in interleaved if node is not None]


def _node_of_each_replica(policy: Backend, nodes: Sequence[Node]) -> tuple[list[Node], int]:
    """Return the node of each policy replica, and the number of GPUs that a replica reserves."""
    if torch.device(policy.device).type == "cpu":
        return [node for node in nodes if node["Resources"].get("CPU")], 0
    node_of_each_gpu = [node for node in nodes for _ in range(_resource_count(node, "GPU"))]
    if not node_of_each_gpu:
        raise InputError(
            "The policy is on a GPU, and the Ray cluster offers none. Add --device cpu."
        )
    return node_of_each_gpu, 1


def _start_replicas(replicas: Sequence[Any], checkpoint_hash: str) -> None:
    """Wait for Ray to schedule the replicas, and then for each to load the policy."""
    try:
        _get([replica.ping.remote() for replica in replicas], SCHEDULING_TIMEOUT_S)
        _get([replica.start.remote(checkpoint_hash) for replica in replicas])
    except RayError as error:
        raise RunError(
            f"Ray could not start the policy on every node: {str(error).strip():.500} Each node "
            "needs this version of vlatune installed, and its GPUs free."
        ) from None


def _actor_class_on(node: Node, actor_class: type, **options: Any) -> Any:
    """Return `actor_class` as a Ray actor class whose instances run only on `node`."""
    pinned = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return ray.remote(actor_class).options(scheduling_strategy=pinned, **options)


def _get(reference: Any, timeout_s: float | None = None) -> Any:
    """Call `ray.get`, but raise an actor's exception without Ray's wrapper around it."""
    try:
        return ray.get(reference, timeout=timeout_s)
    except RayTaskError as error:
        raise error.cause from None


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    """Connect to the cluster for the `with` block, unless the caller is connected already."""
    if ray.is_initialized():
        yield
        return
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        if address != "auto":  # Try the port first, because Ray would retry for minutes.
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        # A worker reserves no GPU but may render on one, so Ray must not hide the GPUs from it.
        variables = {"RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
        ray.init(address, runtime_env={"env_vars": variables}, logging_level="error")
    except (OSError, OverflowError, ValueError) as error:
        raise InputError(
            f"No Ray cluster answers at {address!r} ({error!s:.200}). Give --ray the HOST:PORT "
            "that `ray start --head` printed, or auto."
        ) from None
    except RayError as error:  # For example, the authentication token is missing.
        raise InputError(
            f"The Ray cluster at {address} refused the connection: {error!s:.500}"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()

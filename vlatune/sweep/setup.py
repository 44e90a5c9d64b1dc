"""The policy and the environment that a command's options name, checked against each other."""

import contextlib
import copy
import logging
from pathlib import Path
from typing import Any, NamedTuple

from vlatune.actions import LIBERO_ACTIONS
from vlatune.addresses import is_server
from vlatune.backends.base import Backend
from vlatune.backends.batching import batch_size
from vlatune.envs.base import NamedEnv
from vlatune.envs.fit import require_fit, with_action_kind, with_env_defaults
from vlatune.envs.real_robot import check_robot_fields
from vlatune.envs.registry import BUILT_IN, benchmark, canonical_name, find_env
from vlatune.errors import InputError
from vlatune.models.loading import load
from vlatune.models.remote import BlackBoxServer, ObservationShape, address_hash, connect
from vlatune.plugins import absolute_code_ref, is_code_ref
from vlatune.runs.store import read_store
from vlatune.spec import Observation, PolicySpec
from vlatune.sweep.options import RunOptions
from vlatune.workers.rollout import WorkerConfig

log = logging.getLogger("vlatune")


class EvalSetup(NamedTuple):
    policy: Backend
    env: NamedEnv
    cameras: dict[str, str]  # the policy's name for each, and the environment's
    prompt: str
    env_arguments: dict[str, Any]  # with which `find_env` gives it again

    def worker_config(self) -> WorkerConfig:
        batch = batch_size(self.policy)
        spec = self.policy.spec
        size = spec.state_dim if spec.state_dim in self.env.spec.shorter_states else None
        return WorkerConfig(
            self.env.make, spec, self.cameras, self.prompt, batch, size, self.is_own_env
        )

    @property
    def is_own_env(self) -> bool:
        return self.env.name not in BUILT_IN and is_code_ref(self.env.name)

    def warn_of_an_unused_prompt(self, obs: Observation) -> None:
        if self.prompt and obs.prompt and obs.prompt[0] != self.prompt:
            log.warning("--prompt is not used: the environment has its own, %r.", obs.prompt[0])


def load_policy(options: RunOptions, loaded: Backend | None = None) -> Backend:
    env = options.env and canonical_name(options.env)  # a typo is reported before a download
    if loaded is None and is_server(options.model):
        if options.device or options.dtype:
            raise InputError("A server chooses its own device and dtype. Leave those out.")
        policy = connect(options.server_address, _example(options) if env else None)
        if isinstance(policy, BlackBoxServer):
            _keep_an_older_hash(policy, options)
    else:
        model = options.model if loaded is None else loaded
        policy = load(model, options.device, options.dtype, env=env)
    if options.action_kind:
        policy = copy.copy(policy)  # one that was passed in stays as it is
        policy.spec = with_action_kind(policy.spec, options.action_kind)
    return policy


def load_setup(options: RunOptions, loaded: Backend | None = None) -> EvalSetup:
    policy = load_policy(options, loaded)
    name = canonical_name(options.env or policy.spec.env or "pusht")
    env_options = options.env_options()
    if policy.spec.protocol and benchmark(name) == benchmark(policy.spec.env or "libero:all"):
        env_options.setdefault("protocol", policy.spec.protocol)
    env = find_env(name, **env_options)
    if env.robot:
        check_robot_fields(policy.spec)
        if env.robot.tasks and options.prompt:
            raise InputError("The robot file's [tasks] give the prompts. Leave out --prompt.")
        prompts = env.robot.tasks.values() or [options.prompt or ""]
        if policy.spec.reads_language and not all(prompt.strip() for prompt in prompts):
            raise InputError(
                "The policy needs an instruction. Give --prompt, or one for each of the robot "
                "file's [tasks]."
            )
    try:
        cameras = require_fit(policy.spec, env, options.camera)
    except InputError as misfit:
        if options.env or policy.spec.env:
            raise
        raise _env_needed(policy.spec, env, misfit) from None
    policy = copy.copy(policy)
    policy.spec = with_env_defaults(policy.spec, env.spec)
    arguments = {"name": absolute_code_ref(name), **env_options}
    return EvalSetup(policy, env, cameras, options.prompt or "", arguments)


def _env_needed(policy: PolicySpec, default: NamedEnv, misfit: InputError) -> InputError:
    """For a policy that names no environment, and does not fit the one that stands in."""
    cause = "The model does not say which environment it is for"
    has_libero_sizes = policy.action_dim == 7 and policy.state_dim in (None, 8)
    if has_libero_sizes and policy.action_meaning in (None, LIBERO_ACTIONS):
        suites = ", ".join(name for name in BUILT_IN if benchmark(name) == "libero")
        return InputError(
            f"{cause}. Give --env. Its sizes are LIBERO's, whose suites are {suites}."
        )
    if policy.large and policy.action_dim != default.spec.action_dim:
        return InputError(f"{cause}. Give --env: one of {', '.join(BUILT_IN)}, or file.py:Name.")
    return InputError(f"{cause}, and no --env was given, so the default was tried. {misfit}")


def _keep_an_older_hash(server: BlackBoxServer, options: RunOptions) -> None:
    """Version 0.1.0 knew such a server by its whole address, and its runs must still resume."""
    if options.out:
        older = address_hash(options.server_address)
        with contextlib.suppress(InputError), read_store(Path(options.out).expanduser()) as store:
            if store.fact("protocol")["checkpoint"] == older:
                server.stated_hash = older


def _example(options: RunOptions) -> ObservationShape:
    """What a server that does not describe itself will be sent."""
    env = find_env(options.env or "", **options.env_options()).spec
    return ObservationShape(tuple(options.camera) or env.cameras, env.state_dim)

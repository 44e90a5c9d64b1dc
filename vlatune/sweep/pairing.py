"""The policy and the environment that a command's options name, checked against each other."""

import copy
import logging
from typing import Any, NamedTuple

from vlatune.backends.base import Backend
from vlatune.backends.loading import load
from vlatune.backends.remote import Example, connect, is_server
from vlatune.envs.base import NamedEnv
from vlatune.envs.fit import completed, require_fit
from vlatune.envs.franka import require_stated
from vlatune.envs.registry import benchmark, canonical_name, find_env
from vlatune.errors import InputError
from vlatune.plugins import from_anywhere
from vlatune.spec import Observation
from vlatune.sweep.options import RunOptions
from vlatune.sweep.rollout import Brief

log = logging.getLogger("vlatune")


class Pairing(NamedTuple):
    policy: Backend
    env: NamedEnv
    cameras: dict[str, str]  # the policy's name for each, and the environment's
    prompt: str
    env_arguments: dict[str, Any]  # with which `find_env` gives it again

    def brief(self, batch: int) -> Brief:
        spec = self.policy.spec
        size = spec.state_dim if spec.state_dim in self.env.spec.shorter_states else None
        return Brief(self.env.make, spec, self.cameras, self.prompt, batch, size)

    def warn_of_an_unused_prompt(self, obs: Observation) -> None:
        if self.prompt and obs.prompt and obs.prompt[0] != self.prompt:
            log.warning("--prompt is not used: the environment has its own, %r.", obs.prompt[0])


def load_policy(options: RunOptions, loaded: Backend | None = None) -> Backend:
    env = options.env and canonical_name(options.env)  # a typo is reported before a download
    if loaded is None and is_server(options.model):
        if options.device or options.dtype:
            raise InputError("A server chooses its own device and dtype. Leave those out.")
        return connect(options.model, _example(options) if env else None)
    return load(options.model if loaded is None else loaded, options.device, options.dtype, env=env)


def pair(options: RunOptions, loaded: Backend | None = None) -> Pairing:
    policy = load_policy(options, loaded)
    name = canonical_name(options.env or policy.spec.env or "pusht")
    env_options = options.env_options()
    if policy.spec.protocol and benchmark(name) == benchmark(policy.spec.env or "libero:all"):
        env_options.setdefault("protocol", policy.spec.protocol)
    env = find_env(name, **env_options)
    if env.robot:
        require_stated(policy.spec)
        if env.robot.tasks and options.prompt:
            raise InputError("The robot file's [tasks] give the prompts. Leave out --prompt.")
    cameras = require_fit(policy.spec, env, options.camera)
    policy = copy.copy(policy)
    policy.spec = completed(policy.spec, env.spec)
    arguments = {"name": from_anywhere(name), **env_options}
    return Pairing(policy, env, cameras, options.prompt or "", arguments)


def _example(options: RunOptions) -> Example:
    """What a server that does not describe itself will be sent."""
    env = find_env(options.env or "", **options.env_options()).spec
    return Example(tuple(options.camera) or env.cameras, env.state_dim)

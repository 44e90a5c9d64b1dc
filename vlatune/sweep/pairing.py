"""The policy and the environment that a command's options name, checked against each other."""

import copy
import dataclasses
from typing import NamedTuple

from vlatune.backends.base import Backend
from vlatune.backends.loading import load
from vlatune.envs.base import NamedEnv
from vlatune.envs.fit import require_fit
from vlatune.envs.registry import benchmark, canonical_name, find_env, from_anywhere
from vlatune.sweep.options import GridOptions
from vlatune.sweep.rollout import Brief


class Pairing(NamedTuple):
    policy: Backend
    env: NamedEnv
    cameras: dict[str, str]  # the policy's name for each, and the environment's
    prompt: str
    env_arguments: dict[str, str]  # with which `find_env` gives it again

    def brief(self, batch: int) -> Brief:
        return Brief(self.env.make, self.cameras, self.policy.spec.noise_shape, self.prompt, batch)


def load_policy(options: GridOptions, loaded: Backend | None = None) -> Backend:
    env = options.env and canonical_name(options.env)  # a typo is reported before a download
    return load(options.model if loaded is None else loaded, options.device, options.dtype, env=env)


def pair(policy: Backend, options: GridOptions) -> Pairing:
    name = canonical_name(options.env or policy.spec.env or "pusht")
    env_options = options.env_options()
    if policy.spec.protocol and benchmark(name) == benchmark(policy.spec.env or "libero:all"):
        env_options.setdefault("protocol", policy.spec.protocol)
    env = find_env(name, **env_options)
    cameras = require_fit(policy.spec, env, options.camera)
    if env.spec.gripper and not policy.spec.gripper:
        policy = copy.copy(policy)
        policy.spec = dataclasses.replace(policy.spec, gripper=env.spec.gripper)
    return Pairing(
        policy, env, cameras, options.prompt or "", {"name": from_anywhere(name), **env_options}
    )

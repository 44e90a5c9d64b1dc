"""The policy and the environment that a command's options name, checked against each other."""

import copy
import dataclasses
from typing import NamedTuple

from vlatune.backends.base import Backend
from vlatune.backends.loading import load
from vlatune.envs.base import NamedEnv
from vlatune.envs.fit import require_fit
from vlatune.envs.registry import canonical_name, find_env
from vlatune.sweep.options import GridOptions
from vlatune.sweep.rollout import Brief


class Pairing(NamedTuple):
    policy: Backend
    env: NamedEnv
    cameras: dict[str, str]  # the policy's name for each, and the environment's
    prompt: str

    def brief(self, batch: int) -> Brief:
        return Brief(self.env.make, self.cameras, self.policy.spec.noise_shape, self.prompt, batch)


def load_policy(options: GridOptions, loaded: Backend | None = None) -> Backend:
    env = options.env and canonical_name(options.env)  # a typo is reported before a download
    return load(options.model if loaded is None else loaded, options.device, options.dtype, env=env)


def pair(policy: Backend, options: GridOptions) -> Pairing:
    name = canonical_name(options.env or policy.spec.env or "pusht")
    usual = policy.spec.protocol if name.startswith("libero:") else None
    env = find_env(name, options.protocol or usual, options.assets)
    cameras = require_fit(policy.spec, env, options.camera)
    if env.spec.gripper and not policy.spec.gripper:
        policy = copy.copy(policy)
        policy.spec = dataclasses.replace(policy.spec, gripper=env.spec.gripper)
    return Pairing(policy, env, cameras, options.prompt or "")

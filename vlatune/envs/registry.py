"""From anything that `--env` takes to an environment."""

import functools
from typing import Any

from vlatune.envs.base import Environment, EnvSpec, NamedEnv
from vlatune.envs.gym import GymEnvironment
from vlatune.envs.libero.protocols import SUITES
from vlatune.envs.libero.setup import libero_env
from vlatune.envs.options import EnvOptions
from vlatune.envs.pusht.env import PushT
from vlatune.envs.reach.env import reach_env
from vlatune.envs.real_robot import franka_env
from vlatune.envs.robotwin.setup import robotwin_env
from vlatune.errors import InputError, match_choice
from vlatune.plugins import (
    absolute_code_ref,
    import_class,
    installed_version,
    is_code_ref,
    source_hash,
)

BUILT_IN = (
    "pusht",
    *(f"libero:{suite}" for suite in (*SUITES, "all")),
    "robotwin",
    "franka-reach",
    "franka",
)
KEYS_BY_BENCHMARK = {
    "libero": ("protocol", "assets"),
    "robotwin": ("protocol", "checkout", "python"),
    "franka-reach": ("robot", "safety"),
    "franka": ("robot", "sim"),
}


def canonical_name(name: str) -> str:
    name = name.strip()
    is_own = is_code_ref(name) and not name.lower().startswith(("libero:", "robotwin:"))
    return name if is_own else match_choice("environment", name, BUILT_IN, "; or give file.py:Name")


def benchmark(name: str) -> str:
    return canonical_name(name).partition(":")[0]


def find_env(name: str, **options: Any) -> NamedEnv:
    """`options` are those of `EnvOptions`."""
    name, asked = canonical_name(name), EnvOptions.parse(options)
    for key in asked.model_dump(exclude_none=True):
        if key not in KEYS_BY_BENCHMARK.get(benchmark(name), ()):
            owners = [owner for owner, keys in KEYS_BY_BENCHMARK.items() if key in keys]
            raise InputError(f"--{key} is for {' and '.join(owners)}, and not for {name}.")
    if benchmark(name) == "libero":
        return libero_env(name.removeprefix("libero:"), asked.protocol, asked.assets)
    if name == "robotwin":
        return robotwin_env(asked.protocol, asked.checkout, asked.python)
    if name == "franka-reach":
        return reach_env(asked.robot, asked.safety != "off")
    if name == "franka":
        return franka_env(asked.robot, bool(asked.sim))
    if name == "pusht":
        return NamedEnv(name, PushT.spec, PushT)
    own = import_class(name, Environment)
    if not isinstance(getattr(own, "spec", None), EnvSpec):
        raise InputError(
            f"{name} needs `spec = vlatune.EnvSpec(state_dim, action_dim, max_steps)`."
        )
    for package in own.spec.packages:
        if installed_version(package) == "none":
            raise InputError(f"{name}'s packages has {package!r}, which pip knows by no such name.")
    identity = {"env": f"{own.__name__} {source_hash(own)}"}  # by its text, wherever it lies
    if issubclass(own, GymEnvironment):
        identity["gymnasium"] = installed_version("gymnasium")
    return NamedEnv(name, own.spec, functools.partial(_make_own, absolute_code_ref(name)), identity)


def make_env(name: str, **options: Any) -> Environment:
    """Anything that `--env` takes, started in this process. `options` are as a grid's."""
    return find_env(name, **options).make()


def _make_own(name: str) -> Environment:
    return _own_class(name)()


@functools.cache
def _own_class(name: str) -> type[Environment]:
    return import_class(name, Environment)

"""From anything that `--env` takes to an environment."""

import functools

from vlatune.envs.base import Environment, EnvSpec, NamedEnv
from vlatune.envs.libero.protocols import SUITES
from vlatune.envs.libero.setup import libero_env
from vlatune.envs.pusht import PushT
from vlatune.errors import InputError, choose
from vlatune.plugins import import_class, names_class, source_hash

BUILT_IN = ("pusht", *(f"libero:{suite}" for suite in (*SUITES, "all")))


def canonical_name(name: str) -> str:
    name = name.strip()
    is_own = names_class(name) and not name.lower().startswith("libero:")
    return name if is_own else choose("environment", name, BUILT_IN, "; or give file.py:Name")


def find_env(name: str, protocol: str | None = None, assets: str | None = None) -> NamedEnv:
    name = canonical_name(name)
    if name.startswith("libero:"):
        return libero_env(name.removeprefix("libero:"), protocol, assets)
    if protocol or assets:
        raise InputError(f"--protocol and --assets are for LIBERO, and not for {name}.")
    if name == "pusht":
        return NamedEnv(name, PushT.spec, PushT)
    own = import_class(name, Environment)
    if not isinstance(getattr(own, "spec", None), EnvSpec):
        raise InputError(
            f"{name} needs `spec = vlatune.EnvSpec(state_dim, action_dim, max_steps)`."
        )
    identity = {"env": f"{own.__name__} {source_hash(own)}"}  # by its text, wherever it lies
    return NamedEnv(name, own.spec, functools.partial(_make_own, name), identity)


def make_env(name: str, *, protocol: str | None = None, assets: str | None = None) -> Environment:
    """Anything that `--env` takes, started in this process."""
    return find_env(name, protocol, assets).make()


def _make_own(name: str) -> Environment:
    return _own_class(name)()


@functools.cache
def _own_class(name: str) -> type[Environment]:
    return import_class(name, Environment)

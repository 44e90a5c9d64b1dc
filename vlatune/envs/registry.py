"""From anything that `--env` takes to an environment."""

import importlib.metadata
from dataclasses import dataclass
from typing import Any, Self

from vlatune.envs.base import Environment, EnvSpec
from vlatune.envs.pusht import PushT
from vlatune.errors import InputError, choose
from vlatune.plugins import import_class, names_class, source_hash
from vlatune.spec import PolicySpec

BUILT_IN: dict[str, type[Environment]] = {"pusht": PushT}


@dataclass(frozen=True)
class NamedEnv:
    """An environment's class, and the name by which a worker finds it again."""

    name: str
    cls: type[Environment]

    @classmethod
    def find(cls, name: str) -> Self:
        name = name.strip()
        if not names_class(name):
            name = choose("environment", name, BUILT_IN, "; or give file.py:Name")
            return cls(name, BUILT_IN[name])
        own = import_class(name, Environment)
        if not isinstance(getattr(own, "spec", None), EnvSpec):
            raise InputError(
                f"{name} needs `spec = vlatune.EnvSpec(state_dim, action_dim, max_steps)`."
            )
        return cls(name, own)

    @property
    def spec(self) -> EnvSpec:
        return self.cls.spec

    def protocol(self) -> dict[str, Any]:
        """What must be equal for two runs in this environment to be pooled."""
        own = self.name not in BUILT_IN
        return {
            "env": f"{self.cls.__name__} {source_hash(self.cls)}" if own else self.name,
            "max_steps": self.spec.max_steps,
            **{package: importlib.metadata.version(package) for package in self.spec.packages},
        }

    def require_fit(self, policy: PolicySpec) -> None:
        """Refuse a policy that states anything at odds with this environment."""
        facts = {
            "action_dim": "action size",
            "state_dim": "state size",
            "action_meaning": "action meaning",
            "rate_hz": "control rate",
        }
        faults = [
            f"its {fact} is {theirs!r} and the environment's is {ours!r}"
            for key, fact in facts.items()
            if None not in (theirs := getattr(policy, key), ours := getattr(self.spec, key))
            and str(theirs).casefold() != str(ours).casefold()
            and theirs != ours
        ]
        faults += [
            f"it needs the camera {camera!r} and the environment has "
            f"{', '.join(self.spec.cameras) or 'none'}"
            for camera in policy.cameras
            if camera not in self.spec.cameras
        ]
        if faults:
            raise InputError(
                f"The policy does not fit {self.name}: {'; '.join(faults)}. "
                "Choose another --env or --model."
            )

"""Tune the execution horizon and sampling depth of flow-matching robot policies.

Names load on first use, so that simulator workers and `--help` never import torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vlatune.api import grid as grid
    from vlatune.api import spread as spread
    from vlatune.api import tune as tune
    from vlatune.backends.base import Backend as Backend
    from vlatune.backends.flow import FlowBackend as FlowBackend
    from vlatune.backends.loading import load as load
    from vlatune.envs.base import Environment as Environment
    from vlatune.envs.base import EnvSpec as EnvSpec
    from vlatune.envs.base import Episode as Episode
    from vlatune.envs.base import Start as Start
    from vlatune.envs.base import Step as Step
    from vlatune.envs.gym import GymEnvironment as GymEnvironment
    from vlatune.envs.registry import make_env as make_env
    from vlatune.errors import InputError as InputError
    from vlatune.errors import RunError as RunError
    from vlatune.robot.file import RobotFile as RobotFile
    from vlatune.robot.safety import SafetyLayer as SafetyLayer
    from vlatune.serve.client import Client as Client
    from vlatune.spec import Observation as Observation
    from vlatune.spec import PolicySpec as PolicySpec
    from vlatune.sweep.results import GridResult as GridResult
    from vlatune.sweep.spread import SpreadResult as SpreadResult
    from vlatune.sweep.tune import TuneResult as TuneResult

_HOMES = {
    "Backend": "backends.base",
    "FlowBackend": "backends.flow",
    "load": "backends.loading",
    "Environment": "envs.base",
    "EnvSpec": "envs.base",
    "Episode": "envs.base",
    "Start": "envs.base",
    "Step": "envs.base",
    "GymEnvironment": "envs.gym",
    "make_env": "envs.registry",
    "InputError": "errors",
    "RunError": "errors",
    "RobotFile": "robot.file",
    "SafetyLayer": "robot.safety",
    "Observation": "spec",
    "PolicySpec": "spec",
    "grid": "api",
    "spread": "api",
    "tune": "api",
    "Client": "serve.client",
    "SpreadResult": "sweep.spread",
    "TuneResult": "sweep.tune",
    "GridResult": "sweep.results",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vlatune' has no attribute {name!r}")
    return getattr(importlib.import_module(f"vlatune.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__

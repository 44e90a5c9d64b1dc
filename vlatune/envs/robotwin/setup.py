"""Checks the user's RoboTwin installation in the main process, without importing RoboTwin."""

import contextlib
import functools
import hashlib
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from vlatune.config import cache_folder
from vlatune.envs.base import EnvSpec, NamedEnv
from vlatune.envs.robotwin.env import RoboTwin, RoboTwinInstall
from vlatune.errors import InputError, match_choice

CONFIG_BY_PROTOCOL = {"easy": "demo_clean", "hard": "demo_randomized"}  # files in task_config/
STEP_LIMITS_FILE = "task_config/_eval_step_limit.yml"
ACTION_MEANING = "target joint positions: left arm, left gripper, right arm, right gripper (1 open)"
# The files of a checkout that affect an episode, besides the chosen config and the assets.
HASHED_FILE_PATTERNS = ("envs/**/*.py", "description/**/*.json", "task_config/_*.yml")
# This script also imports numpy and yaml, so that it fails wherever bridge.py could not start.
PRINT_VERSIONS_SCRIPT = """
import importlib.metadata as metadata, numpy, yaml
versions = {str(dist.metadata["Name"]).lower(): dist.version for dist in metadata.distributions()}
print(versions.get("sapien", "none"), versions.get("mplib", "none"))
"""


def robotwin_env(protocol: str | None, checkout: str | None, python: str | None) -> NamedEnv:
    """Check the installation, and describe `--env robotwin` without starting it.

    Args:
        protocol: "easy" (the default), "hard", or the name of a file in task_config/.
        checkout: The folder of RoboTwin's repository.
        python: The interpreter that has RoboTwin's dependencies.
    """
    if not checkout or not python:
        raise InputError(
            "RoboTwin runs in its own install. Name its folder with --checkout, and its "
            "interpreter with --python."
        )
    folder = Path(checkout).expanduser().absolute()
    if not (folder / STEP_LIMITS_FILE).is_file():
        raise InputError(
            f"{checkout} is not a RoboTwin 2.0 checkout: it has no {STEP_LIMITS_FILE}."
        )
    protocol_name, config_file = _find_config(folder, protocol or "easy")
    step_limits = _read_yaml(folder / STEP_LIMITS_FILE)
    spec = EnvSpec(
        state_dim=14,
        action_dim=14,
        max_steps=max(step_limits.values()),
        cameras=("head_camera", "left_camera", "right_camera"),
        tasks=tuple(step_limits),
        episodes=100,
        vets_starts=True,
        action_meaning=ACTION_MEANING,
        action_kind="position",
        gripper=(6, 13),
        worker_gb=6.0,
        most_workers=4,  # each worker also holds a motion planner and a ray tracer on the GPU
        timeout_s=600.0,
    )

    interpreter, sapien_version, mplib_version = _inspect_interpreter(python)
    checkout_hash = _hash_checkout(folder, config_file)
    # Cached verdicts on seeds hold only for the same code, assets, simulator and planner.
    cache_key = f"{checkout_hash}-{_hash_asset_listing(folder)}-{sapien_version}-{mplib_version}"
    install = RoboTwinInstall(
        checkout=folder,
        python=interpreter,
        python_path=os.environ.get("PYTHONPATH", ""),
        config=config_file.stem,
        step_limits=step_limits,
        verdict_cache=cache_folder() / "robotwin" / cache_key,
    )
    return NamedEnv(
        name="robotwin",
        spec=spec,
        make=functools.partial(RoboTwin, spec, install),
        identity={
            "protocol": protocol_name,
            "checkout": checkout_hash,
            "sapien": sapien_version,
            "mplib": mplib_version,
        },
    )


def _find_config(checkout: Path, protocol: str) -> tuple[str, Path]:
    """Return the canonical name of `protocol` and its config file, which must name one robot."""
    config_names = sorted(path.stem for path in checkout.glob("task_config/[!_.]*.yml"))
    name = match_choice("protocol", protocol, [*CONFIG_BY_PROTOCOL, *config_names])
    config_file = checkout / "task_config" / f"{CONFIG_BY_PROTOCOL.get(name, name)}.yml"
    if len(_read_yaml(config_file).get("embodiment", ())) != 1:
        raise InputError(
            f"{config_file}: `embodiment` must name a single two-armed robot, such as aloha-agilex."
        )
    return name, config_file


def _hash_checkout(checkout: Path, config_file: Path) -> str:
    """Hash the code, instructions and configuration that determine an episode."""
    files = sorted(path for pattern in HASHED_FILE_PATTERNS for path in checkout.glob(pattern))
    contents = b"".join(path.read_bytes() for path in [config_file, *files])
    return hashlib.sha256(contents).hexdigest()[:16]


def _hash_asset_listing(checkout: Path) -> str:
    """Hash each asset's path, size and modification time. The contents are too large to read."""
    listing = []
    for folder, _, names in os.walk(checkout / "assets", followlinks=True):
        for name in names:
            if name.endswith(".pyc"):
                continue
            path = Path(folder, name)
            with contextlib.suppress(OSError):  # skip a broken link
                status = path.stat()
                relative_path = path.relative_to(checkout)
                listing.append(f"{relative_path} {status.st_size} {status.st_mtime_ns}")
    return hashlib.sha256(os.fsencode("\n".join(sorted(listing)))).hexdigest()[:8]


def _inspect_interpreter(python: str) -> tuple[str, str, str]:
    """Run the interpreter, and return its absolute path and its versions of SAPIEN and mplib."""
    executable = shutil.which(Path(python).expanduser())
    if not executable:
        raise InputError(f"There is no program {python}. Give --python RoboTwin's bin/python.")
    result = subprocess.run(
        [executable, "-c", PRINT_VERSIONS_SCRIPT], capture_output=True, text=True
    )
    printed_words = result.stdout.split()
    if result.returncode or len(printed_words) < 2:
        last_error_line = result.stderr.strip().split("\n")[-1]
        raise InputError(
            f"{python} is not RoboTwin's interpreter ({last_error_line}). Check --python."
        )
    sapien_version, mplib_version = printed_words[-2:]
    return str(Path(executable).absolute()), sapien_version, mplib_version


def _read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML mapping, and report any problem as an `InputError`."""
    import yaml

    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"Cannot read {path}: {cause}") from None

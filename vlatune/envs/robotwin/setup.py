"""What the driver finds out once for all RoboTwin workers, without importing RoboTwin."""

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
from vlatune.envs.robotwin.env import Install, RoboTwin
from vlatune.errors import InputError, match_choice

SETTINGS = {"easy": "demo_clean", "hard": "demo_randomized"}
LIMITS = "task_config/_eval_step_limit.yml"
ACTIONS = "target joint positions: left arm, left gripper, right arm, right gripper (1 open)"
DECISIVE_FILES = ("envs/**/*.py", "description/**/*.json", "task_config/_*.yml")
VERSIONS = """
import importlib.metadata as metadata, numpy, yaml
found = {str(one.metadata["Name"]).lower(): one.version for one in metadata.distributions()}
print(*(found.get(name, "none") for name in ("sapien", "mplib")))
"""


def robotwin_env(protocol: str | None, checkout: str | None, python: str | None) -> NamedEnv:
    if not checkout or not python:
        raise InputError(
            "RoboTwin runs in its own install. Name its folder with --checkout, and its "
            "interpreter with --python."
        )
    folder = Path(checkout).expanduser().absolute()
    if not (folder / LIMITS).is_file():
        raise InputError(f"{checkout} is not a RoboTwin 2.0 checkout: it has no {LIMITS}.")
    own = sorted(path.stem for path in folder.glob("task_config/[!_.]*.yml"))
    name = match_choice("protocol", protocol or "easy", [*SETTINGS, *own])
    config = folder / "task_config" / f"{SETTINGS.get(name, name)}.yml"
    if len(_read(config).get("embodiment", ())) != 1:
        raise InputError(
            f"{config}: vlatune runs one two-armed `embodiment`, such as aloha-agilex."
        )
    limits = _read(folder / LIMITS)
    spec = EnvSpec(
        state_dim=14,
        action_dim=14,
        max_steps=max(limits.values()),
        cameras=("head_camera", "left_camera", "right_camera"),
        tasks=tuple(limits),
        episodes=100,
        vets_starts=True,
        action_meaning=ACTIONS,
        action_kind="position",
        gripper=(6, 13),
        worker_gb=6.0,
        most_workers=4,  # each also holds a planner and a ray tracer on the GPU
        timeout_s=600.0,
    )
    interpreter, sapien, mplib = _try_interpreter(python)
    files = [config, *sorted(path for kind in DECISIVE_FILES for path in folder.glob(kind))]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
    verdicts = cache_folder() / "robotwin" / f"{digest}-{_assets_mark(folder)}-{sapien}-{mplib}"
    python_path = os.environ.get("PYTHONPATH", "")
    install = Install(folder, interpreter, python_path, config.stem, limits, verdicts)
    identity = {"protocol": name, "checkout": digest, "sapien": sapien, "mplib": mplib}
    return NamedEnv("robotwin", spec, functools.partial(RoboTwin, spec, install), identity)


def _assets_mark(checkout: Path) -> str:
    """Changes when any asset does. There are gigabytes of them, so none is read."""
    listing = []
    for folder, _, names in os.walk(checkout / "assets", followlinks=True):
        for path in (Path(folder, name) for name in names if not name.endswith(".pyc")):
            with contextlib.suppress(OSError):  # a broken link
                status = path.stat()
                listing.append(
                    f"{path.relative_to(checkout)} {status.st_size} {status.st_mtime_ns}"
                )
    return hashlib.sha256(os.fsencode("\n".join(sorted(listing)))).hexdigest()[:8]


def _try_interpreter(python: str) -> list[str]:
    """Its full path, and its versions of SAPIEN and mplib."""
    found = shutil.which(Path(python).expanduser())
    if not found:
        raise InputError(f"There is no program {python}. Give --python RoboTwin's bin/python.")
    done = subprocess.run([found, "-c", VERSIONS], capture_output=True, text=True)
    if done.returncode or len(done.stdout.split()) < 2:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise InputError(f"{python} is not RoboTwin's interpreter ({cause}). Check --python.")
    return [str(Path(found).absolute()), *done.stdout.split()[-2:]]


def _read(path: Path) -> dict[str, Any]:
    import yaml

    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (OSError, TypeError, ValueError, yaml.YAMLError) as error:
        raise InputError(f"Cannot read {path}: {' '.join(str(error).split())}") from None

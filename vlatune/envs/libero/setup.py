"""What the driver finds out once for all LIBERO workers: tasks, starts, assets and a renderer."""

import functools
import importlib.metadata
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

from vlatune.actions import LIBERO_ACTIONS
from vlatune.envs.base import EnvSpec, NamedEnv
from vlatune.envs.libero.env import CAMERAS, Libero, Task
from vlatune.envs.libero.protocols import PROTOCOLS, STANDARD_SUITES, STORED_STARTS, SUITES
from vlatune.errors import InputError, match_choice
from vlatune.plugins import installed_version, missing_extra_error

PINNED = {"hf-libero": "0.1.6", "robosuite": "1.4.0", "mujoco": "3.3.7"}
ASSETS_REPOSITORY = "lerobot/libero-assets"
ASSET_FOLDERS = (
    "articulated_objects",
    "scenes",
    "stable_hope_objects",
    "stable_scanned_objects",
    "turbosquid_objects",
)
DEFAULT_ASSETS = "~/.cache/libero/assets"  # where LIBERO itself keeps them
RENDER_CHECK = """
import mujoco
model = mujoco.MjModel.from_xml_string("<mujoco><worldbody><geom size='1'/></worldbody></mujoco>")
data = mujoco.MjData(model)
mujoco.mj_forward(model, data)
with mujoco.Renderer(model, 32, 32) as renderer:
    renderer.update_scene(data)
    assert renderer.render().any(), "the picture is black"
"""


def libero_env(suite: str, protocol_name: str | None, assets: str | None) -> NamedEnv:
    protocol = PROTOCOLS[match_choice("protocol", protocol_name or "openpi", PROTOCOLS)]
    _require_pinned_versions()
    suites = STANDARD_SUITES if suite == "all" else (suite,)
    tasks = {name: task for one in suites for name, task in _read_tasks(one).items()}
    renderer = pick_renderer()
    spec = EnvSpec(
        state_dim=8,
        action_dim=7,
        max_steps=max(protocol.limits[one] for one in suites),
        cameras=tuple(CAMERAS),
        tasks=tuple(tasks),
        episodes=STORED_STARTS,
        starts=STORED_STARTS if protocol.stored_starts else None,
        action_meaning=LIBERO_ACTIONS,
        rate_hz=20.0,
        action_kind="delta",
        gripper=(6,),
        packages=tuple(PINNED),
        worker_gb=2.8,
        worker_gpu_gb=0.0 if renderer == "osmesa" else 0.8,  # an estimate, mostly textures
    )
    make = functools.partial(Libero, spec, tasks, protocol, _find_assets(assets), renderer)
    identity = {"protocol": protocol.name, "renderer": renderer, "texture_colours": "linear"}
    return NamedEnv(f"libero:{suite}", spec, make, identity)


@functools.cache
def pick_renderer() -> str:
    """The first that draws a picture. Each is tried apart: a process cannot change its mind."""
    defaults = ["egl", "osmesa"] if sys.platform == "linux" else ["glfw"]
    candidates = [os.environ["MUJOCO_GL"].lower()] if os.environ.get("MUJOCO_GL") else defaults
    faults = []
    for name in candidates:
        command, variables = (
            [sys.executable, "-P", "-c", RENDER_CHECK],
            {**os.environ, "MUJOCO_GL": name},
        )
        try:
            done = subprocess.run(
                command, env=variables, capture_output=True, text=True, timeout=60
            )
        except subprocess.TimeoutExpired:
            faults.append(f"{name} hung")
            continue
        if done.returncode == 0:
            return name
        errors = re.findall(r"^\S*Error.*", done.stderr, re.MULTILINE)
        faults.append(f"{name} failed ({errors[0] if errors else f'status {done.returncode}'})")
    raise InputError(
        f"MuJoCo cannot render here: {'; '.join(faults)}. Install your GPU's EGL driver, or "
        "OSMesa (apt-get install libosmesa6), and leave MUJOCO_GL unset."
    )


def _require_pinned_versions() -> None:
    for package, wanted in PINNED.items():
        found = installed_version(package)
        if found != wanted:
            raise missing_extra_error(f"LIBERO needs {package} {wanted} (found: {found})", "libero")


def _read_tasks(suite: str) -> dict[str, Task]:
    """Without importing LIBERO, which writes to the home folder and may ask questions."""
    import torch

    root = Path(str(importlib.metadata.distribution("hf-libero").locate_file("libero/libero")))
    folder = SUITES[suite]
    names = runpy.run_path(str(root / "benchmark/libero_suite_task_map.py"))["libero_task_map"][
        folder
    ]
    return {
        name: Task(
            suite,
            root / "bddl_files" / folder / f"{name}.bddl",
            re.sub(r"^[A-Z_]+SCENE\d+_", "", name).replace("_", " "),
            # A pickle, but one of the installed package's own files.
            torch.load(root / "init_files" / folder / f"{name}.pruned_init", weights_only=False),
        )
        for name in names
    }


def _find_assets(named: str | None) -> Path:
    folder = Path(named or DEFAULT_ASSETS).expanduser().absolute()
    lacking = [name for name in ASSET_FOLDERS if not (folder / name).is_dir()]
    if not lacking:
        return folder
    if named:
        raise InputError(f"{named} is not LIBERO's assets folder: it has no {lacking[0]}/.")
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(ASSETS_REPOSITORY, repo_type="dataset"))
    except Exception as error:  # the client's errors have no common base
        raise InputError(
            f"Cannot download LIBERO's assets, the data set {ASSETS_REPOSITORY} "
            f"({type(error).__name__}). Fetch it elsewhere, and name its folder with --assets."
        ) from error

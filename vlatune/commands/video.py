"""`vlatune video`: chosen episodes of a stored run, filmed by replaying their actions."""

import itertools
import logging
import re
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

from vlatune.commands.options import OUTCOMES, VideoOptions
from vlatune.commands.video_replay import ReplayJob, render_video
from vlatune.control.knobs import MEASURED
from vlatune.control.setting import Setting
from vlatune.envs.base import NamedEnv, task_named
from vlatune.envs.registry import find_env
from vlatune.errors import InputError, match_choice
from vlatune.plugins import is_code_ref
from vlatune.runs.store import Store, read_store
from vlatune.spec import resolve_camera_alias
from vlatune.sweep.initial_states import InitialStates
from vlatune.sweep.plan import knob_value
from vlatune.workers.executor import max_local_workers
from vlatune.workers.pool import WorkerPool
from vlatune.workers.process import Worker
from vlatune.workers.rollout import WorkerConfig

FOLDER = "videos"
REPLAY_TIMEOUTS = 10  # a replay renders every step

log = logging.getLogger("vlatune")


def make_videos(options: VideoOptions, progress: Callable[[int, int], None]) -> list[Path]:
    """Write them into the run's folder, calling `progress(done, total)`."""
    with read_store(Path(options.run).expanduser()) as store:
        env = stored_env(store)
        if env.robot:
            raise InputError("Trials on an arm cannot be replayed, so they cannot be filmed.")
        if not env.spec.cameras:
            raise InputError(f"{env.name} has no camera to film with.")
        names = options.camera or env.spec.cameras[:1]
        offered = env.spec.cameras
        cameras = tuple(
            match_choice("camera", resolve_camera_alias(name, offered), offered) for name in names
        )
        found = list(itertools.islice(_takes(store, env, options, cameras), options.limit + 1))
    takes = found[: options.limit]
    if len(found) > len(takes):
        log.info("More episodes match. A higher --limit would film more than %d.", len(takes))
    if not takes:
        raise InputError(
            f"No episode in {options.run} matches. Try --outcome any, or leave out a choice."
        )
    try:
        takes[0].path.parent.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write to {options.run}: {error.strerror}.") from None
    workers = min(options.workers or max_local_workers(None, env.spec), len(takes))
    timeout_s = env.spec.timeout_s * REPLAY_TIMEOUTS
    progress(0, len(takes))
    with WorkerPool(lambda _: Worker(WorkerConfig(env.make), timeout_s), workers) as pool:
        by_task = sorted(takes, key=lambda take: take.episode.task)
        for done, _ in enumerate(pool.map(render_video, by_task), start=1):
            progress(done, len(takes))
    return [take.path for take in takes]


def stored_env(store: Store) -> NamedEnv:
    """The run's environment, if it is still the same."""
    env, protocol = find_env(**store.fact("env")), store.fact("protocol")
    for key, value in env.protocol().items():
        if key != "renderer" and protocol.get(key) != value:
            change = f"its {key} was {protocol.get(key)!r}, and is now {value!r}"
            if key == "env" and is_code_ref(env.name):
                change = f"{env.name}, or a file that it imports, has changed since"
            raise InputError(f"{store.folder} cannot be replayed here: {change}.")
    return env


def _takes(
    store: Store, env: NamedEnv, options: VideoOptions, cameras: tuple[str, ...]
) -> Iterator[ReplayJob]:
    """The earliest episodes first, so that a few videos cover many cells and tasks."""
    outcomes = OUTCOMES[options.outcome or ("any" if options.episodes else "failed")]
    tasks = [task_named(name, env.spec) for name in options.tasks or env.spec.tasks]
    starts = InitialStates.stored(env.spec, store)
    for cell, task, index, success in store.listing():
        if (
            success in outcomes
            and task in tasks
            and index in (options.episodes or (index,))
            and _matches(cell, options)
        ):
            name = f"{_label(str(cell))} {_label(task)} {index} {'solved' if success else 'failed'}"
            path = store.folder.absolute() / FOLDER / (name.replace(" ", "_") + ".mp4")
            yield ReplayJob(
                starts.episode(task, index),
                *store.traces(cell, task, index),
                success,
                cameras,
                path,
            )


def _matches(cell: Setting, options: VideoOptions) -> bool:
    """Return whether the cell has one of the values that the user gave for each knob."""
    knobs = cell.knobs()
    for name, texts in options.given_knobs().items():
        if name == "phases":  # matched by label, since the profile file may be gone
            wanted = [None if text.lower() == "none" else Path(text).stem for text in texts]
        else:
            wanted = [knob_value(name, text) for text in texts]
        matches_measured = name == "delay" and cell.is_measured and MEASURED in wanted
        if knobs[name] not in wanted and not matches_measured:
            return False
    return True


def _label(text: str) -> str:
    """Fit for a file's name, and never the same for two texts."""
    label = re.sub(r"[^\w= ]", "-", text, flags=re.ASCII)[:100]
    return label if label == text else f"{label}-{zlib.crc32(text.encode()):08x}"

"""`vlatune check`: everything that a sweep relies on, tried once and put in words."""

import time
from collections.abc import Generator, Iterator
from pathlib import Path

import numpy as np
import torch

from vlatune.backends.base import Backend, as_input_error
from vlatune.backends.placement import device_name, dtype_name
from vlatune.commands.video_replay import side_by_side
from vlatune.control.setting import Setting
from vlatune.envs.base import task_named
from vlatune.errors import InputError, RunError
from vlatune.robot.operator import Operator
from vlatune.runs.episodes import EpisodeJob
from vlatune.spec import Array, Observation
from vlatune.sweep.initial_states import InitialStates
from vlatune.sweep.on_robot import start_control_process
from vlatune.sweep.options import RunOptions
from vlatune.sweep.protocol import file_label
from vlatune.sweep.setup import load_policy, load_setup
from vlatune.workers.pool import WorkerPool
from vlatune.workers.process import Worker, WorkerLostError

Finding = tuple[str, str]


def check(options: RunOptions) -> Iterator[Finding]:
    """Yield (topic, finding) as each is established, and raise at the first fault."""
    policy = load_policy(options)
    yield "model", options.model
    yield from _describe(policy)
    if not (options.env or policy.spec.env) and policy.spec.large:
        yield "simulator", "none is named, so a test pattern stands in; give --env to try one"
        obs = policy.example(options.prompt or "")
        yield from _try_policy(policy, obs, options)
        return

    setup = load_setup(options, policy)
    env = setup.env
    if env.robot:
        with start_control_process(setup, Operator(is_present=False)) as bridge:
            obs, nearest = bridge.look(setup.prompt or next(iter(env.robot.tasks.values()), ""))
        yield "robot", f"it answers, and was not moved; {nearest}"
        yield from _try_policy(policy, obs, options)
        return
    task, *_ = (task_named(name, env.spec) for name in options.tasks or env.spec.tasks)
    worker_config, starts = setup.worker_config(), InitialStates(env.spec, options.seed, {})
    with WorkerPool(lambda _: Worker(worker_config, env.spec.timeout_s), 1) as pool:
        starts.extend(pool, task, 1)
        job = EpisodeJob(Setting(policy.spec.s, policy.spec.N), starts.episode(task, 0))
        worker = pool.worker(0)
        try:
            (request,) = worker.advance([], [job]).requests
            setup.warn_of_an_unused_prompt(request.obs)
            chunk = yield from _try_policy(policy, request.obs, options)
            worker.advance([chunk[:, None]], [])
        except WorkerLostError as lost:
            raise RunError(f"The simulator {env.name} {lost}") from None
    versions = ", ".join(f"{key} {value}" for key, value in env.protocol().items() if key != "env")
    yield "simulator", f"{env.name} started {task} and ran a chunk ({versions})"
    yield "simulator's actions", env.spec.action_meaning or "not stated"


def _describe(policy: Backend) -> Iterator[Finding]:
    spec = policy.spec
    yield from policy.checkpoint_facts().items()
    yield "hash", policy.checkpoint_hash()
    for knob, value in {"H": spec.horizon, "s": spec.s, "N": spec.N}.items():
        yield knob, f"{value}, from {policy.origin(knob)}"
    yield "cameras", ", ".join(spec.cameras) or "none"
    yield "state", f"{spec.state_dim} numbers" if spec.state_dim else "size not stated"
    meaning = spec.action_meaning or "meaning not stated (a card's action_meaning states it)"
    rate = f", at {spec.rate_hz:g} Hz" if spec.rate_hz else ""
    gripper = f"; the gripper is at {list(spec.gripper)}" if spec.gripper else ""
    yield "actions", f"{spec.action_dim} numbers{rate}: {meaning}{gripper}"
    name = device_name(policy.device)
    yield "device", f"{name}, {dtype_name(policy.dtype)}, torch {torch.__version__}"


def _try_policy(
    policy: Backend, obs: Observation, options: RunOptions
) -> Generator[Finding, None, Array]:
    with as_input_error():
        start = time.perf_counter()
        chunk = policy.sample(obs)
        seconds = time.perf_counter() - start
    images, text = policy.model_input(obs)
    if text is not None:
        yield "text", repr(text)
    if images:
        path = (
            Path(options.out or "reports").expanduser() / f"check_{file_label(options.model)}.png"
        )
        _save_side_by_side(list(images.values()), path)
        yield "picture", f"{path} shows what the model sees, left to right: {', '.join(images)}"
    first = np.array2string(chunk[0, 0], precision=3, suppress_small=True, max_line_width=1000)
    yield "first action", f"{first}, after {seconds:.2f} s from cold"
    return chunk


def _save_side_by_side(images: list[Array], path: Path) -> None:
    import cv2

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(cv2.imencode(".png", side_by_side(images)[..., ::-1])[1].tobytes())
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}. Choose another --out.") from None

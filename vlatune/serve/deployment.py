"""What a server runs: a policy and a setting, checked against the profile and this machine."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlatune.addresses import is_server
from vlatune.backends.base import BLANK_OBSERVATION_HINTS, Backend, as_input_error, typical_prompt
from vlatune.backends.batching import batch_size, sample_batch
from vlatune.backends.latency import require_delay, time_setting
from vlatune.backends.placement import dtype_name
from vlatune.control.fingerprint import Fingerprint
from vlatune.control.profile import Profile
from vlatune.control.requests import dummy_request, observations_per_batch
from vlatune.control.scheduler import Hooks
from vlatune.control.setting import KNOBS, Setting
from vlatune.envs.base import NamedEnv
from vlatune.envs.fit import with_action_kind, with_env_defaults
from vlatune.envs.real_robot import check_robot_fields
from vlatune.envs.registry import canonical_name, find_env
from vlatune.errors import InputError, RunError
from vlatune.models.fingerprint import fingerprint_of
from vlatune.models.loading import load
from vlatune.models.vla.backend import VlaBackend
from vlatune.models.vla.network import MAX_GRAPHED_OBSERVATIONS
from vlatune.serve.options import ServeOptions
from vlatune.spec import resolve_camera_alias

DEFAULT_FRAME = (480, 640)
USUAL_FRAMES = ((256, 256), DEFAULT_FRAME, (360, 640))  # GR00T has graphs for each aspect ratio

log = logging.getLogger("vlatune")


class Deployment(NamedTuple):
    policy: Backend
    setting: Setting
    checkpoint: str  # its hash
    is_pinned: bool  # by a profile: clients may ask for its settings only
    prompt: str  # for requests that have none
    cameras: Mapping[str, str] = {}  # the client's or the robot's name for each of the policy's
    own_names: frozenset[str] = frozenset()  # cameras that may also come by the policy's name
    frame_size: tuple[int, int] = DEFAULT_FRAME  # at which calls are timed

    @property
    def remembers(self) -> bool:
        return bool(self.policy.spec.history or self.policy.spec.past_actions)

    def beyond_stock_clients(self) -> str | None:
        """What a client that keeps no episode state, and waits for each chunk, could not run."""
        setting = self.setting
        is_plain = setting.join == "wait" or (setting.join == "splice" and not setting.delay)
        needs = {
            "a memory of the episode": self.is_pinned and self.remembers,
            "phases": setting.phases is not None,
            "a correction": setting.correct is not None,
            "frozen noise": setting.noise == "frozen",
            f"joining by {setting.join}": not is_plain,
            f"the selector {Path(setting.select).name}": setting.select not in ("first", "medoid"),
        }
        return ", ".join(need for need, applies in needs.items() if applies) or None


def deploy(options: ServeOptions, arm: NamedEnv | None = None) -> Deployment:
    knobs = options.model_dump(include=set(KNOBS), exclude_none=True)
    if options.profile is None:
        profile = Profile.parse(knobs)
    else:
        profile = Profile.read(Path(options.profile))
        if knobs:
            raise InputError(
                f"--{next(iter(knobs))} would change what {options.profile} measured. Leave it "
                "out, or edit the profile."
            )
    if arm and profile.s is None:
        raise InputError("On a robot s is never a default. Give --s, or a profile that has it.")
    policy = _load(options, profile)
    checkpoint = policy.checkpoint_hash()
    measured = profile.fingerprint or Fingerprint()
    for before in (profile.checkpoint, measured.weights):
        if before not in (None, checkpoint):
            raise InputError(
                f"The checkpoint has changed since {options.profile} was measured: its hash was "
                f"{before:.12} and is {checkpoint:.12}. Restore it, or tune again."
            )
    if profile.checkpoint or profile.fingerprint:
        _require_as_measured(options, profile, fingerprint_of(policy, checkpoint), arm)
    _complete_spec(policy, options, profile)
    if arm:
        check_robot_fields(policy.spec)
        policy.spec = with_env_defaults(policy.spec, arm.spec)
    stated = profile.model_dump(include=set(KNOBS), exclude_none=True)
    policy.refuse_unsupported({knob: [value] for knob, value in stated.items()})
    setting = profile.setting(policy.spec)
    policy.require_runnable(setting)
    if profile.code not in (None, code := Hooks.of(setting).source_hash()) and code:
        raise InputError(
            f"A function that {options.profile} names has changed since it was measured. "
            "Restore it, or tune again."
        )
    cameras = _cameras(options, measured)
    # A name that the environment had for some view cannot be taken to mean another.
    own_names = frozenset(
        camera
        for camera in cameras.keys() - options.camera.keys()
        if resolve_camera_alias(camera, measured.cameras_offered) not in measured.cameras_offered
    )
    return Deployment(
        policy,
        setting,
        checkpoint,
        is_pinned=options.profile is not None,
        prompt=options.prompt or profile.prompt,
        cameras=cameras,
        own_names=own_names,
        frame_size=measured.frame_size or DEFAULT_FRAME,
    )


def _require_as_measured(
    options: ServeOptions, profile: Profile, now: Fingerprint, arm: NamedEnv | None
) -> None:
    """Other hardware is allowed, since the delay is checked on it."""
    if (measured := profile.fingerprint) is None:
        if now.cameras or arm:
            log.warning(
                "%s does not say which cameras or robot it was measured with. Give the --camera "
                "that tune was given, or repeat that tune command, which adds them.",
                options.profile,
            )
        return
    if changes := measured.policy_changes(now):
        raise InputError(
            f"The policy has changed since {options.profile} was measured: {'; '.join(changes)}. "
            "Restore its card or its spec, or tune again."
        )
    if arm and (changes := measured.robot_changes(arm.robot_facts)):
        raise InputError(
            f"{options.robot} is not the robot that {options.profile} was measured on: "
            f"{'; '.join(changes)}. Restore it, or tune again. To run it unmeasured, remove those "
            "keys from the profile's [fingerprint.robot]."
        )
    if measured.hardware not in (None, now.hardware):
        log.warning(
            "The profile was measured on %s, and this is %s.", measured.hardware, now.hardware
        )


def _cameras(options: ServeOptions, measured: Fingerprint) -> dict[str, str]:
    """--camera may give a measured view a new name, but not put another view in its place."""
    for camera, name in options.camera.items():
        source = measured.camera_sources.get(camera)
        view = resolve_camera_alias(name, measured.cameras_offered)
        if source and view != source and view in measured.cameras_offered:
            raise InputError(
                f"--camera {camera}={name} would change what {options.profile} measured, which was "
                f"{camera}={source}. Leave it out, or edit the profile's camera_sources."
            )
    return measured.camera_sources | options.camera


def _load(options: ServeOptions, profile: Profile) -> Backend:
    model = options.model or profile.model or ("pusht" if profile.checkpoint is None else None)
    if model is None or is_server(model):
        raise InputError("Name the checkpoint to serve with --model.")
    env = options.env or profile.env
    policy = load(
        model, options.device, options.dtype or profile.dtype, env=env and canonical_name(env)
    )
    if profile.dtype and profile.dtype.strip().lower() != dtype_name(policy.dtype):
        raise InputError(f"{options.profile} was measured in {profile.dtype}. Leave out --dtype.")
    if not profile.fingerprint and profile.device not in (None, policy.device_kind()):
        log.warning(
            "The profile was measured on %s, and this is %s.", profile.device, policy.device
        )
    return policy


def _complete_spec(policy: Backend, options: ServeOptions, profile: Profile) -> None:
    """With the robot's facts from the options and the profile."""
    if options.action_kind and profile.action_kind not in (None, options.action_kind):
        raise InputError(
            f"{options.profile} was measured with {profile.action_kind} actions. Leave out "
            "--action-kind."
        )
    policy.spec = with_action_kind(policy.spec, options.action_kind)
    if options.env:
        policy.spec = with_env_defaults(policy.spec, find_env(options.env).spec)
    facts = profile.stated_actions()
    if profile.state_dim:
        facts["state_dim"] = profile.state_dim
    if not facts.get("gripper"):  # an empty list only says that none was known
        facts.pop("gripper", None)
    if options.rate:
        if profile.rate_hz and not math.isclose(profile.rate_hz, options.rate):
            log.warning(
                "The profile was measured at %g Hz, so its results say little about %g Hz.",
                profile.rate_hz,
                options.rate,
            )
        facts["rate_hz"] = options.rate
    policy.spec = dataclasses.replace(policy.spec, **facts)


def _capture_graphs(policy: VlaBackend, samples: set[int], frame_size: tuple[int, int]) -> None:
    for K, size in itertools.product(samples, {frame_size, *USUAL_FRAMES}):
        most = min(observations_per_batch(batch_size(policy), K), MAX_GRAPHED_OBSERVATIONS)
        for rows in range(1, most + 1):
            policy.warm_up(policy.example(size=size).take(np.zeros(rows, int)), K)


def warm_up(deployment: Deployment, waiting: float | None = None) -> float | None:
    """Run every call that the setting makes; give the slowest one's typical milliseconds.

    `waiting` is as for `require_delay`. It is given for an arm, which has no client to bring an
    instruction.
    """
    policy, setting = deployment.policy, deployment.setting
    if waiting and policy.spec.reads_language and not deployment.prompt.strip():
        raise InputError("The policy needs an instruction. Give it with --prompt.")
    calls = list(dict.fromkeys(phase_setting.call for phase_setting in setting.phase_settings))
    obs = policy.example(deployment.prompt or typical_prompt(policy), deployment.frame_size)
    try:
        with as_input_error(*BLANK_OBSERVATION_HINTS):
            if isinstance(policy, VlaBackend) and policy.device_kind() == "cuda":
                _capture_graphs(policy, {call.K for call in calls}, deployment.frame_size)
            slowest = time_setting(policy, obs, setting)
            for call in calls if policy.device_kind() != "cpu" else ():  # each size has its graph
                for rows in range(2, observations_per_batch(batch_size(policy), call.K) + 1):
                    many = obs.take(np.zeros(rows, int))
                    sample_batch(policy, [dummy_request(call, many, policy.spec)])
    except (InputError, RunError) as error:
        if policy.spec.state_dim or setting.delay:
            raise
        log.warning("%s It starts cold; state_dim in its spec would let it warm up.", error)
        return None
    if deployment.is_pinned or setting.delay or waiting:
        require_delay(setting, policy.spec.rate_hz, slowest, waiting)
    return float(np.median(slowest))

"""`vlatune serve --robot`: the policy here, and the arm in a control process. No port is opened."""

import contextlib
import logging
from pathlib import Path
from typing import Any

from vlatune.backends.batching import sample_batch, single_robot_batching
from vlatune.control.requests import InferenceRequest
from vlatune.control.tallies import counts_of
from vlatune.envs.fit import require_fit
from vlatune.envs.real_robot import check_open_loop_time, franka_env
from vlatune.errors import InputError, RunError
from vlatune.robot.messages import TICK_SHARE_WITH_NO_DELAY, RobotSetup, Trial, TrialOutcome
from vlatune.robot.operator import Operator
from vlatune.robot.process import ControlProcess
from vlatune.serve.deployment import deploy, warm_up
from vlatune.serve.options import ServeOptions
from vlatune.serve.recorder import Recorder
from vlatune.spec import Array, resolve_camera_alias

log = logging.getLogger("vlatune")


def drive(options: ServeOptions) -> list[dict[str, Any]]:
    """How each episode went. A rehearsal or a shadow is one; otherwise the operator decides."""
    env = franka_env(options.robot, options.sim)
    robot, deployment = env.robot, deploy(options, env)
    assert robot is not None
    policy, setting = deployment.policy, deployment.setting
    renames = {
        camera: name
        for camera, name in deployment.cameras.items()
        if camera not in deployment.own_names
        or resolve_camera_alias(name, env.spec.cameras) in env.spec.cameras
    }
    cameras = require_fit(policy.spec, env, renames)
    check_open_loop_time(robot, setting)
    if len(robot.tasks) > 1 and not deployment.prompt:
        raise InputError(f"{options.robot} has several tasks. Give the instruction with --prompt.")
    prompt, outcomes = (
        deployment.prompt or next(iter(robot.tasks.values()), ""),
        list[TrialOutcome](),
    )
    with contextlib.ExitStack() as stack:
        recorder = Recorder(Path(options.record).expanduser()) if options.record else None
        stack.callback(recorder.close if recorder else lambda: None)
        stack.enter_context(single_robot_batching(policy))
        warm_up(deployment._replace(prompt=prompt), TICK_SHARE_WITH_NO_DELAY)

        def answer(request: InferenceRequest) -> Array:
            candidates = sample_batch(policy, [request])[0].actions
            if recorder:
                recorder.add(request.obs, candidates[:, 0])
            return candidates

        is_attended = not (options.sim or options.shadow)  # nothing real can move otherwise
        operator = stack.enter_context(Operator(is_attended))
        setup = RobotSetup(robot, policy.spec, cameras, options.sim, options.trace)
        bridge = stack.enter_context(ControlProcess(setup, answer, operator))
        log.info(
            "Running %s on the prompt %r%s", setting, prompt, ", with no motion" * options.shadow
        )

        def run() -> TrialOutcome:
            trial = Trial(setting, (0, env.spec.tasks[0], len(outcomes)), prompt, options.shadow)
            outcomes.append(outcome := bridge.run(trial)[0])
            counts = (
                f"{outcome.tallies.get(name, 0)} {name}" for name in ("clips", "vetoes", "stops")
            )
            log.info("%s %d ticks, %s", outcome.ending, len(outcome.targets), ", ".join(counts))
            return outcome

        if is_attended:
            while bridge.home() and operator.ask(
                "Enter: go; then any key stops it. q: stop here.", "\n"
            ):
                run()
        elif not (options.shadow or bridge.try_home()):
            raise RunError("The rehearsal could not begin.")
        elif run().is_fault:
            raise RunError(outcomes[-1].ending)
    return [
        {"ending": one.ending, "ticks": len(one.targets), "counts": counts_of(one.tallies)}
        for one in outcomes
    ]

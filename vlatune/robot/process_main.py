"""The control process. It alone talks to the arm, and it loads neither torch nor the policy."""

import contextlib
import gc
import os
import pickle
import queue
import signal
import sys
import threading
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from vlatune.control.realtime import RealTimeScheduler
from vlatune.control.requests import InferenceRequest
from vlatune.control.scheduler import Hooks, Scheduler
from vlatune.control.tallies import episode_tallies
from vlatune.errors import InputError, RunError, describe_error
from vlatune.robot.cameras import CameraReader
from vlatune.robot.franka import sim
from vlatune.robot.franka.arm import FrankaArm
from vlatune.robot.franka.collision_model import CollisionModel
from vlatune.robot.loop import ControlLoop, Halted
from vlatune.robot.messages import RobotSetup, Trial, TrialOutcome
from vlatune.robot.paths import Motion, straight
from vlatune.robot.safety import SafetyLayer
from vlatune.robot.shadow import Shadow
from vlatune.robot.state import REACHED, RobotState, state_of
from vlatune.spec import Array, Observation

FIRST_CHUNK_S = 60  # the arm is at rest meanwhile
LATE_TICKS = 1  # that any other chunk may be


class Control:
    """Its public methods are the driver's orders."""

    def __init__(self, link: Connection, heart: int) -> None:
        self._link, self._heart = link, heart
        self._sender = ThreadPoolExecutor(1)  # a frozen driver must not block the loop
        self._awaited = deque[Future[Array]]()
        self._orders = queue.SimpleQueue[tuple[Any, ...] | None]()
        self._halt = threading.Event()

    def obey(self, stack: contextlib.ExitStack) -> None:
        self._stack = stack
        threading.Thread(target=self._listen, daemon=True).start()
        while order := self._orders.get():
            try:
                result = getattr(self, order[0])(*order[1:])
            except (InputError, RunError) as error:
                result = (InputError if isinstance(error, InputError) else RunError)(str(error))
            except ConnectionError as error:
                result = RunError(str(error))
            except Exception as error:
                result = RunError(f"The control process failed with {describe_error(error)}")
            self._tell("done", result)

    def connect(self, setup: RobotSetup) -> None:
        self._setup, robot = setup, setup.robot
        trace = None
        if setup.trace:
            try:
                trace = self._stack.enter_context(Path(setup.trace).expanduser().open("a"))
            except OSError as error:
                raise InputError(f"Cannot write {setup.trace}: {error.strerror}.") from None
        self._feeds = {
            name: CameraReader(name, robot.cameras[name]) for name in set(setup.cameras.values())
        }
        address = self._stack.enter_context(sim.started()) if setup.is_rehearsal else robot.address
        self._arm = FrankaArm(robot, address or "", robot.realtime and not setup.is_rehearsal)
        self._body = CollisionModel(robot)
        self._loop = ControlLoop(
            self._arm, self._feeds, self._heart, 1 / robot.rate_hz, trace, self._halt
        )
        gc.freeze()

    def look(self, prompt: str) -> tuple[Observation, str]:
        """With no motion. Also says what is nearest."""
        reading = self._arm.read()
        obs = self._observe(reading, Motion(reading.joints, np.zeros(7)), prompt)
        return obs, self._body.nearest(reading.joints)

    def home(self) -> str | None:
        """Recover from any reflex, and go home with the gripper open. Gives what prevented that."""
        robot = self._setup.robot
        try:
            self._arm.recover()
            layer = SafetyLayer(robot, self._arm.read().joints)
            path = straight(layer.motion.target, np.array(robot.home), layer.limits)
            opened = np.pad(path, ((0, 0), (0, int(robot.gripper))))
            _, ticks = layer.choose(opened[None], "joint_position")
            if ticks < len(path):
                return f"The straight way home is not safe: {layer.body.nearest(path[ticks])}."
            left = iter(range(ticks + 2))
            self._loop.run(
                layer, lambda _: None if next(left, None) is None else layer.advance(1)[0]
            )
        except (InputError, RunError) as error:
            return str(error)
        except Halted:
            return "It was halted."
        return None

    def run(self, trial: Trial) -> TrialOutcome:
        """Each trial has its own scheduler and safety layer, so nothing queued outlives it."""
        robot, reading = self._setup.robot, self._arm.read()
        layer = SafetyLayer(robot, reading.joints, gripper=reading.gripper)
        if trial.is_shadow:
            layer = Shadow(robot, reading.joints, lambda words: self._tell("note", words))
        scheduler = Scheduler(
            trial.setting, self._setup.policy, trial.episode, Hooks.of(trial.setting), layer
        )
        realtime, targets = (
            RealTimeScheduler(scheduler, self._ask, 1 / robot.rate_hz, FIRST_CHUNK_S),
            list[Array](),
        )
        ending, is_fault = "The time is up.", False

        def next_target(reading: RobotState) -> Array | None:
            nonlocal ending
            tip = self._body.tip(reading.joints)
            if targets and robot.goal and np.linalg.norm(tip - robot.goal) < REACHED:
                ending = "The arm reached its goal."
                return None
            if len(targets) >= robot.trial_s * robot.rate_hz:
                return None
            if isinstance(layer, Shadow):
                layer.motion = Motion(reading.joints, np.zeros(7))
            targets.append(realtime.step(self._observe(reading, layer.motion, trial.prompt)))
            realtime.timeout_s = LATE_TICKS / robot.rate_hz
            return targets[-1]

        try:
            self._loop.run(layer, next_target, not trial.is_shadow)
        except Halted:
            ending = "The operator stopped it."
        except (InputError, RunError) as error:
            ending, is_fault = str(error), True
        sent = np.array(targets, np.float32)
        tallies = episode_tallies(scheduler, sent) if targets else {}
        tallies |= {"late ticks": realtime.late_ticks, "watchdog stops": is_fault * 1}
        return TrialOutcome(ending, is_fault, sent, scheduler.replans.total(), tallies)

    def _observe(self, reading: RobotState, motion: Motion, prompt: str) -> Observation:
        images = {ours: self._feeds[name].frame[None] for ours, name in self._setup.cameras.items()}
        state = state_of(self._setup.robot, self._body, reading, motion)
        return Observation(state[None], images, [prompt])

    def _ask(self, request: InferenceRequest, seconds: float) -> Future[Array]:
        self._awaited.append(answer := Future[Array]())
        self._tell("ask", request)
        return answer

    def _tell(self, *message: Any) -> None:
        self._sender.submit(self._link.send_bytes, pickle.dumps(message))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                match self._link.recv():
                    case ("chunks", chunks):
                        self._awaited.popleft().set_result(chunks)
                    case ("halt",):
                        self._halt.set()
                    case order:
                        self._halt.clear()
                        self._orders.put(order)
        for answer in self._awaited:
            answer.set_exception(RunError("The policy's process has gone."))
        self._orders.put(None)


def main(link: int, heart: int) -> None:
    for descriptor in (link, heart):
        os.set_inheritable(descriptor, False)
    with contextlib.ExitStack() as stack:
        Control(Connection(link), heart).obey(stack)
    os.killpg(0, signal.SIGKILL)  # the arm is at rest, and franky's threads may never end


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

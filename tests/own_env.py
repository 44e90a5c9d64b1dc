"""Environments as a user would write them, for the tests to name as own_env.py:Name."""

import dataclasses
import itertools
import os
import signal
import sys
import time
from pathlib import Path

import gymnasium
import numpy as np

import vlatune


class Line(vlatune.Environment):
    """Walk along a line to x = 3. $FAULT makes episode 5 go wrong, once or $FAULT_ALWAYS."""

    spec = vlatune.EnvSpec(
        state_dim=2, action_dim=1, max_steps=12, tasks=("near", "far"), episodes=6, timeout_s=5
    )

    def reset(self, episode, cameras):
        is_in_a_worker_process = "pytest" not in sys.modules
        assert not (is_in_a_worker_process and "torch" in sys.modules)
        print("a simulator's chatter")
        self.episode, self.steps = episode, 0
        self.x = np.random.default_rng(episode.start).uniform() - 2 * (episode.task == "far")
        return vlatune.Step(np.array([self.x, 0.0]))

    def step(self, action, cameras):
        self.steps += 1
        if (self.episode.index, self.steps) == (5, 2) and "FAULT" in os.environ:
            self.go_wrong(os.environ["FAULT"], Path(os.environ["FAULT_MARK"]))
        self.x += float(action[0])
        return vlatune.Step(np.array([self.x, self.steps]), self.x / 3, success=self.x > 3)

    def go_wrong(self, fault, mark):
        if mark.exists() and "FAULT_ALWAYS" not in os.environ:
            return
        mark.write_text(str(os.getpid()))
        if fault == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif fault == "hang":
            time.sleep(3600)
        elif fault == "spin":
            sum(range(10**15))  # one native call, which never lets go of the GIL
        raise RuntimeError("the renderer broke")


class Arm(vlatune.Environment):
    """LIBERO's sizes, with cameras that show noise."""

    spec = vlatune.EnvSpec(state_dim=8, action_dim=7, max_steps=12, cameras=("image", "image2"))

    def reset(self, episode, cameras):
        self.generator = np.random.default_rng(episode.start)
        return self.step(np.zeros(7), cameras)._replace(prompt="lift the cube")

    def step(self, action, cameras):
        images = {
            name: self.generator.integers(256, size=(48, 64, 3), dtype="u1") for name in cameras
        }
        return vlatune.Step(np.tanh(np.append(action, 0)), images=images)


class Flaky(Line):
    """Cheap enough for many lanes, and dies at the 40th reset of each process."""

    spec = dataclasses.replace(Line.spec, lanes=256)
    resets = itertools.count(1)

    def reset(self, episode, cameras):
        if next(self.resets) == 40:
            os._exit(1)
        return super().reset(episode, cameras)


class Car(vlatune.GymEnvironment):
    spec = vlatune.EnvSpec(state_dim=2, action_dim=1, max_steps=200, cameras=("side",))

    def make(self, task):
        return gymnasium.make("MountainCarContinuous-v0", render_mode="rgb_array")

    def succeeded(self, reward, terminated, info):
        return terminated


class Unjudged(Car):
    succeeded = vlatune.GymEnvironment.succeeded


class GymPushT(vlatune.GymEnvironment):
    spec = vlatune.EnvSpec(state_dim=2, action_dim=2, max_steps=300, cameras=("pixels",))

    def make(self, task):
        return gymnasium.make("gym_pusht:gym_pusht/PushT-v0", obs_type="pixels_agent_pos")


class Fickle(Car):
    """Gives other rewards in every process."""

    def step(self, action, cameras):
        return super().step(action, cameras)._replace(reward=os.getpid())


class Gated(Line):
    """Once the sweep is on, episode 1 moves only while the policy is busy with episode 0."""

    spec = dataclasses.replace(Line.spec, timeout_s=120)

    def reset(self, episode, cameras):
        if episode.index == 1 and Path("sweeping").exists():
            while not Path("computing").exists():
                time.sleep(0.01)
            Path("stepped").touch()
        return super().reset(episode, cameras)


class Coins(vlatune.Environment):
    """Solved with a chance that depends on how the first action is spread, and so on N."""

    spec = vlatune.EnvSpec(
        1, 1, max_steps=1, tasks=("<script>x</script>", "=1+1"), starts=50, lanes=256
    )

    def reset(self, episode, cameras):
        return vlatune.Step(np.zeros(1))

    def step(self, action, cameras):
        return vlatune.Step(np.zeros(1), float(action[0]), success=abs(action[0] - 0.3) < 0.2)


class Uneven(Coins):
    spec = vlatune.EnvSpec(1, 1, max_steps=1, tasks=("hard", "easy", "easier"), lanes=256)

    def reset(self, episode, cameras):
        self.is_easy = episode.task != "hard"
        return super().reset(episode, cameras)

    def step(self, action, cameras):
        step = super().step(action, cameras)
        return step._replace(success=step.success or self.is_easy)


def rightmost(candidates, state, plan):
    return candidates[:, -1, 0]

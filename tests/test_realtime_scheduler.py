"""`RealTimeScheduler` on a fake clock, with a policy whose action j of chunk n is 100 n + j."""

import dataclasses
import math
from types import SimpleNamespace

import numpy as np
import pytest

import vlatune
from vlatune.control import realtime
from vlatune.control.scheduler import Hooks, Scheduler
from vlatune.control.setting import Setting

pytestmark = pytest.mark.unit

SPEC = vlatune.PolicySpec(horizon=6, action_dim=1, s=3, N=2, action_kind="position")
PERIOD_S = 1.0
TIMEOUT_S = 4.5


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(realtime, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


class Reply:
    """A future that is ready at a set time. Waiting for it moves the fake clock."""

    def __init__(self, clock, ready_at, chunks):
        self.clock = clock
        self.ready_at = ready_at
        self.chunks = chunks

    def result(self, timeout):
        if self.ready_at > self.clock.now + timeout:
            self.clock.now += timeout
            raise TimeoutError
        self.clock.now = max(self.clock.now, self.ready_at)
        return self.chunks


class Robot:
    """A control loop whose state is its tick. Chunk n takes `latencies[n]` seconds, or none."""

    def __init__(self, clock, setting, latencies, spec=SPEC, spoil=lambda chunks: chunks):
        self.clock = clock
        self.latencies = latencies
        self.spoil = spoil
        self.requests = []
        self.actions = []
        scheduler = Scheduler(setting, spec, (0, "task", 0), Hooks())
        self.control = realtime.RealTimeScheduler(scheduler, self.ask, PERIOD_S, TIMEOUT_S)

    def ask(self, request, seconds_allowed):
        self.requests.append(request)
        number = len(self.requests)
        chunks = 100 * number + np.arange(6, dtype=np.float32).reshape(1, 1, 6, 1)
        ready_at = self.clock.now + self.latencies.get(number, 0)
        return Reply(self.clock, ready_at, self.spoil(chunks))

    def run(self, ticks, seconds_per_tick=PERIOD_S):
        for _ in range(ticks):
            obs = vlatune.Observation([[len(self.actions)]])
            self.actions.append(self.control.step(obs)[0])
            self.clock.now += seconds_per_tick
        return self.actions


@pytest.mark.parametrize("latency", [0, 1.9])
@pytest.mark.parametrize("seconds_per_tick", [PERIOD_S, 0], ids=["on time", "ahead of the clock"])
def test_a_chunk_takes_over_after_exactly_the_delay(clock, latency, seconds_per_tick):
    robot = Robot(clock, Setting(3, 2, delay=2), {2: latency})
    assert robot.run(8, seconds_per_tick) == [100, 101, 102, 103, 104, 202, 203, 204]
    assert [request.obs.state[0, 0] for request in robot.requests] == [0, 3, 6]
    assert (robot.control.late_ticks, robot.control.starved_ticks) == (0, 0)


def test_with_no_delay_the_robot_waits_for_each_chunk(clock):
    robot = Robot(clock, Setting(3, 2), {1: 2, 2: 4})
    assert robot.run(5) == [100, 101, 102, 200, 201]
    assert clock.now == 5 * PERIOD_S + 2 + 4


def test_a_late_chunk_never_holds_up_a_tick_and_skips_what_ran_meanwhile(clock):
    robot = Robot(clock, Setting(3, 2, delay=1), {2: 1.5})
    assert robot.run(7) == [100, 101, 102, 103, 104, 202, 203]
    assert (robot.control.late_ticks, robot.control.starved_ticks) == (1, 0)
    assert clock.now == 7 * PERIOD_S


@pytest.mark.parametrize(("action_kind", "still"), [("position", 105), ("delta", 0)])
def test_silence_means_old_actions_then_stillness_then_an_error(clock, action_kind, still):
    spec = dataclasses.replace(SPEC, action_kind=action_kind)
    robot = Robot(clock, Setting(3, 2, delay=1), {2: math.inf}, spec)
    with pytest.raises(vlatune.RunError, match=r"4\.5 s"):
        robot.run(100)
    # The chunk was asked for at 3 s and due at 4 s, so the tick at 9 s is the first past its limit.
    assert robot.actions == [100, 101, 102, 103, 104, 105, still, still, still]
    assert (robot.control.late_ticks, robot.control.starved_ticks) == (5, 3)


def test_a_first_chunk_that_never_comes_is_an_error_after_the_timeout(clock):
    robot = Robot(clock, Setting(3, 2, delay=1), {1: math.inf})
    with pytest.raises(vlatune.RunError, match="late"):
        robot.run(1)
    assert clock.now == TIMEOUT_S


@pytest.mark.parametrize(
    "spoil", [lambda chunks: chunks * np.nan, lambda chunks: chunks[:, :, :5]], ids=["NaN", "short"]
)
def test_a_bad_chunk_never_reaches_the_robot(clock, spoil):
    robot = Robot(clock, Setting(3, 2), {}, spoil=spoil)
    with pytest.raises(vlatune.RunError, match="NaN"):
        robot.run(1)


def test_the_first_observation_stands_in_for_a_history_before_it(clock):
    robot = Robot(clock, Setting(3, 2), {}, dataclasses.replace(SPEC, history=4))
    robot.run(7)
    pasts = [[obs.state[0, 0] for obs in request.obs.past] for request in robot.requests[1:]]
    assert pasts == [[0, 0, 1, 2], [2, 3, 4, 5]]

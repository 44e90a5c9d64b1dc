"""A policy that looks many steps back gets those steps, and nothing else is rendered or sent."""

import dataclasses
from concurrent.futures import Future
from types import SimpleNamespace

import numpy as np
import pytest

import vlatune
from vlatune.control import realtime
from vlatune.control.phases import Phases
from vlatune.control.realtime import RealTimeScheduler
from vlatune.control.scheduler import Hooks, Scheduler
from vlatune.control.setting import Setting
from vlatune.envs.base import Episode
from vlatune.runs.episodes import EpisodeJob
from vlatune.wire import codecs, openpi
from vlatune.wire.fields import RequestParser
from vlatune.workers.rollout import VectorRollout, WorkerConfig

pytestmark = pytest.mark.unit

SPEC = vlatune.PolicySpec(
    horizon=20,
    action_dim=1,
    s=8,
    N=1,
    cameras=("top",),
    action_kind="position",
    gripper=(0,),
    history=1,
    history_lags=(15,),
)
LAGS = (40, 9, 2)
CHUNKS = np.repeat([0, 1], 10).astype(np.float32).reshape(1, 1, 20, 1)


class Counter(vlatune.Environment):
    """An environment whose state and whose one pixel are the number of the step."""

    spec = vlatune.EnvSpec(state_dim=1, action_dim=1, max_steps=100, cameras=("top",))

    def reset(self, episode, cameras):
        self.number = -1
        self.rendered = []
        return self.step(None, cameras)

    def step(self, action, cameras):
        self.number += 1
        if cameras:
            self.rendered.append(self.number)
        images = {name: np.full((1, 1, 3), self.number, np.uint8) for name in cameras}
        return vlatune.Step(np.array([self.number]), images=images)


def steps_shown(obs):
    return [frame.images["top"].item(0) for frame in (*obs.past, obs)]


def run_episode(setting, lags):
    """Return the steps whose frames each request held, and the steps that were rendered."""
    env = Counter()
    spec = dataclasses.replace(SPEC, history=len(lags), history_lags=lags)
    rollouts = VectorRollout(WorkerConfig(lambda: env, spec, {"top": "top"}))
    reply = rollouts.advance([], [EpisodeJob(setting, Episode("default", 0, 0))])
    requests = []
    while not reply.records:
        requests.append(steps_shown(reply.requests[0].obs))
        reply = rollouts.advance([CHUNKS], [])
    return requests, env.rendered


def assert_looks_back(requests, lags):
    assert len(requests) > 3
    for *past, now in requests:
        assert past == [max(now - lag, 0) for lag in lags]


@pytest.mark.parametrize("lags", [(15,), (40, 9, 2)])
@pytest.mark.parametrize("join", ["splice", "wait", "rtc"])
@pytest.mark.parametrize(
    ("s", "delay"), [(1, 0), (8, 0), (20, 0), (8, 3), (4, 7), (18, 5), (9, 13)]
)
def test_a_sweep_renders_only_the_steps_that_the_policy_reads(s, delay, join, lags):
    requests, rendered = run_episode(Setting(s, 1, delay=delay, join=join), lags)
    assert_looks_back(requests, lags)
    # The last few renders may be for a replan that the episode's end forestalls.
    surely_read = Counter.spec.max_steps - lags[0]
    read = {step for request in requests for step in request}
    assert {step for step in rendered if step < surely_read} <= read


@pytest.mark.parametrize(
    "phase",
    [
        {"s": 3, "from_step": 30, "until_step": 60},
        {"N": 2, "gripper_within": 5},
        {"N": 2, "from_step": 30},
    ],
)
def test_phases_that_move_the_replans_still_get_the_right_steps(phase):
    phases = Phases.parse({"label": "test", "phases": [{"name": "near", **phase}]})
    requests, _ = run_episode(Setting(8, 1, phases=phases), (15,))
    assert_looks_back(requests, (15,))


def test_a_control_loop_sends_only_the_steps_that_the_policy_reads():
    requests = []

    def send(request, timeout_s):
        requests.append(steps_shown(request.obs))
        reply = Future()
        reply.set_result(CHUNKS)
        return reply

    scheduler = Scheduler(Setting(8, 1), SPEC, (0, "task", 0), Hooks())
    control = RealTimeScheduler(scheduler, send, period_s=1, timeout_s=60)
    frame = np.zeros((1, 1, 1, 3), np.uint8)  # written over at each tick, as a camera's buffer is
    for tick in range(33):
        frame[:] = tick
        control.step(vlatune.Observation(np.zeros((1, 1)), {"top": frame}))
    assert requests == [[0], [0, 8], [1, 16], [9, 24], [17, 32]]


def shown(obs):
    """Return all that a request shows. With no past, a policy lets the present stand in for it."""
    past = obs.past or [obs] * len(LAGS)
    steps = [(step.state.item(), step.images["top"].item(0)) for step in (*past, obs)]
    return steps, obs.past_actions.tobytes()


@pytest.mark.parametrize("join", ["splice", "wait", "rtc"])
@pytest.mark.parametrize(("s", "delay"), [(1, 0), (8, 0), (8, 3), (4, 7), (18, 5)])
def test_a_control_loop_shows_the_policy_what_a_sweep_does(monkeypatch, s, delay, join):
    """A robot and a Client both run this loop. Its requests go through the wire's format here."""
    spec = dataclasses.replace(SPEC, history=len(LAGS), history_lags=LAGS, past_actions=LAGS[0])
    setting = Setting(s, 1, delay=delay, join=join)
    rollouts = VectorRollout(WorkerConfig(Counter, spec, {"top": "top"}))
    reply = rollouts.advance([], [EpisodeJob(setting, Episode("default", 0, 0))])
    swept = []
    while not reply.records:
        swept.append(shown(reply.requests[0].obs))
        reply = rollouts.advance([CHUNKS + len(swept)], [])

    served = []

    def send(request, timeout_s):
        message, _ = codecs.unpack(codecs.pack(openpi.write_request(request)))
        received = openpi.read_request(message[openpi.EXTENSION_KEY], RequestParser(spec, {}, ""))
        served.append(shown(received.obs))
        answer = Future()
        answer.set_result(CHUNKS + len(served))
        return answer

    actions = []  # the fake clock advances by one second per tick
    monkeypatch.setattr(realtime, "time", SimpleNamespace(monotonic=lambda: len(actions)))
    scheduler = Scheduler(setting, spec, (0, "default", 0), Hooks())
    control = RealTimeScheduler(scheduler, send, period_s=1, timeout_s=60)
    for tick in range(Counter.spec.max_steps):
        frame = np.full((1, 1, 1, 3), tick, np.uint8)
        actions.append(control.step(vlatune.Observation([[tick]], {"top": frame})))
    assert served == swept
    assert np.array_equal(actions, reply.records[0].actions)


@pytest.mark.parametrize("lags", [(15,), (3, 15), (15, 15), (15, 0), (2.5, 1), 15])
def test_lags_that_do_not_describe_the_history_are_refused(lags):
    with pytest.raises(vlatune.InputError, match="history_lags must hold"):
        dataclasses.replace(SPEC, history=2, history_lags=lags)

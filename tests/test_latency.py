"""Latency, on a clock that only the policy moves: how it is measured, kept, tuned at and served."""

import dataclasses
import itertools
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import LINE, run_grid, run_tune, stored_episodes
from own_policies import Gaussian

import vlatune
from vlatune import machine
from vlatune.backends import latency
from vlatune.commands import tune
from vlatune.control.profile import Profile
from vlatune.control.setting import BatchKey, Setting
from vlatune.flow.solvers import SolverConfig
from vlatune.runs.store import read_store
from vlatune.serve import deployment
from vlatune.serve.options import ServeOptions
from vlatune.sweep import timing
from vlatune.sweep.options import TuneOptions

pytestmark = [pytest.mark.unit, pytest.mark.usefixtures("in_process_workers")]

REAL_LIMITS = {"MAX_SECONDS": latency.MAX_SECONDS, "ATTEMPTS": latency.ATTEMPTS}
COINS = {"env": LINE.replace(":Line", ":Coins"), "s": 2, "workers": 1, "out": "run"}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, waited=0.0)
    for module in (latency, timing):
        monkeypatch.setattr(module, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(latency, "cpu_wait_seconds", lambda: clock.waited)
    for name, value in REAL_LIMITS.items():
        monkeypatch.setattr(latency, name, value)
    return clock


class Paced(Gaussian):
    """A call takes `ms(N)`. A control step is 50 ms."""

    spec = vlatune.PolicySpec(4, 1, s=2, N=2, state_dim=1, rate_hz=20, action_kind="delta")

    def __init__(self, clock, ms, **spec):
        self.clock = clock
        self.ms = ms
        self.spec = dataclasses.replace(self.spec, **spec)

    def draw_chunks(self, obs, solver_configs, *more):
        self.clock.now += self.ms(solver_configs[0].N) / 1000
        return super().draw_chunks(obs, solver_configs, *more)


def timed(clock, ms, all_N=(1,)):
    def ask(request):
        clock.now += ms(request.solver_config.N) / 1000

    calls = [BatchKey(SolverConfig(N, "euler")) for N in all_N]
    return latency.time_calls(ask, Paced.spec, vlatune.Observation(np.zeros((1, 1))), calls)


def cells_of(policy, **options):
    return run_grid(model=policy, episodes=1, **COINS | options).cells


def served(policy, profile, monkeypatch, **options):
    monkeypatch.setattr(deployment, "load", lambda *_, **__: policy)
    found = deployment.deploy(ServeOptions.parse({"profile": profile, "model": "paced", **options}))
    deployment.warm_up(found)
    return found


@pytest.mark.parametrize(("ms", "calls"), [(0.5, 100), (40, 60), (290, 21), (20_000, 3)])
def test_enough_calls_are_timed_within_a_bounded_time(clock, ms, calls):
    (timings,) = timed(clock, lambda _: ms).ms.values()
    assert len(timings) == calls
    assert clock.now == pytest.approx((calls + 1) * ms / 1000)


@pytest.mark.parametrize("calls", [3, 10, 19, 40, 60, 100])
def test_the_p95_covers_95_percent_of_later_calls(calls):
    ms = np.random.default_rng(0).lognormal(4, 0.15, (4000, calls + 50))
    covered = np.mean([row[calls:] <= latency.p95_ms(row[:calls]) for row in ms])
    assert 0.945 < covered < 0.999


def test_a_measured_delay_allows_for_one_slow_call_in_ten(clock):
    times = itertools.cycle([40] * 9 + [120])
    (cell,) = cells_of(Paced(clock, lambda _: next(times)), N=1, delay="measured")
    assert cell.delay == 3


@pytest.mark.parametrize("kind", ["inverted", "drifting", "waiting"])
def test_a_disturbed_measurement_is_repeated(clock, kind):
    count = itertools.count()

    def ms(N):
        number = next(count)
        if kind == "inverted" and number < 122:
            return 30 / N
        if kind == "drifting" and number < 60:
            return 20 * N
        if kind == "waiting" and number < 122:
            clock.waited += N / 100
            return 20 * N
        return 10 * N

    timings = timed(clock, ms, (1, 2))
    assert [np.mean(one) for one in timings.ms.values()] == pytest.approx([10, 20])
    assert timings.disturbance is None


def test_the_wait_for_a_core_is_read_in_seconds(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "SCHEDULER_STATISTICS", tmp_path / "schedstat")
    assert machine.cpu_wait_seconds() == 0
    (tmp_path / "schedstat").write_text("7000000000 2500000000 12\n")
    assert machine.cpu_wait_seconds() == 2.5


def test_timings_from_a_busy_machine_are_not_kept_and_never_replace_quiet_ones(clock, caplog):
    stalls = itertools.cycle([0] * 9 + [500])
    busy = Paced(clock, lambda N: 10 * N + (next(stalls) if N == 1 else 0))
    assert [cell.latency_ms for cell in cells_of(busy, N=[1, 2])] == pytest.approx([10, 20])
    assert "N=1 took longer than N=2" in caplog.text
    for ms in (lambda N: 9 * N, lambda N: 100 / N):
        cells = cells_of(Paced(clock, ms), N=[1, 2])
        assert [cell.latency_ms for cell in cells] == pytest.approx([9, 18])


def test_a_steady_load_is_noticed_once_it_has_gone_and_a_small_change_keeps_the_cells(clock):
    options = {"N": 1, "delay": "measured"}
    cells = [cells_of(Paced(clock, lambda _, ms=ms: ms), **options)[0] for ms in (420, 110, 95)]
    assert [cell.latency_ms for cell in cells] == pytest.approx([420, 110, 110])
    assert [cell.delay for cell in cells] == [11, 3, 3]  # the first has the margin for few calls


def test_other_hardware_is_timed_afresh_for_every_cell_in_the_run(clock, monkeypatch):
    cells_of(Paced(clock, lambda N: 100 + N), N=[1, 2], delay="measured")
    monkeypatch.setattr("vlatune.backends.base.cpu_name", lambda: "a newer one")
    (cell,) = cells_of(Paced(clock, lambda N: 90 + N), N=1, delay="measured")
    assert (cell.latency_ms, cell.delay) == (pytest.approx(91), 2)
    with read_store(Path("run")) as store:
        other = store.fact("call N=2 euler K=1")
    assert (other["hardware"], other["ms"][0]) == ("a newer one", pytest.approx(92))


def test_tune_by_default_measures_what_a_stock_client_can_be_served(clock, monkeypatch):
    policy = Paced(clock, lambda N: 40 * N, N=3)
    result = run_tune(model=policy, N=[1, 3], budget=20, **COINS)
    raced = [[one.setting[knob] for knob in ("N", "delay", "join")] for one in result.race]
    assert raced == [[1, 0, "wait"], [3, 3, "wait"]]
    assert (result.default["delay"], result.default["join"]) == (3, "wait")
    assert served(policy, result.profile, monkeypatch).beyond_stock_clients() is None


def test_a_profile_on_a_ticks_edge_is_served_and_one_from_a_faster_machine_is_not(
    clock, monkeypatch
):
    result = run_tune(model=Paced(clock, lambda _: 99), N=2, budget=10, **COINS)
    assert served(Paced(clock, lambda _: 102), result.profile, monkeypatch).setting.delay == 2
    times = itertools.cycle([80] * 8 + [150])
    for ms in (lambda _: 115, lambda _: next(times)):
        with pytest.raises(vlatune.InputError, match="cannot keep a delay of 2"):
            served(Paced(clock, ms), result.profile, monkeypatch)


def test_a_measured_delay_is_each_cells_own_and_stays_the_same(clock):
    cells = cells_of(Paced(clock, lambda N: 20 * N), N=[1, 12], delay="Measured")
    assert [cell.delay for cell in cells] == [1, 5]
    # Measured afresh, 192 ms would need only 4 steps.
    cells = cells_of(Paced(clock, lambda N: 16 * N), N=[1, 4, 12], delay="Measured")
    assert [cell.delay for cell in cells] == [1, 2, 5]


def test_a_cell_over_the_latency_limit_never_runs_and_an_edited_profile_is_kept(clock):
    options = {"model": Paced(clock, lambda N: N, N=10), "budget": 50, **COINS}
    first = run_tune(**options, N=10)
    assert (first.verdict, first.confirmation) == ("keep the default", None)
    edited = first.profile.read_text() + "# mine"
    first.profile.write_text(edited)
    result = run_tune(**options, N=[10, 14], max_ms_per_step=6)  # they take 5 and 7 ms per step
    assert [entrant.episodes > 0 for entrant in result.race] == [True, False]
    assert Path("run/tuned.1.toml").read_text() == edited
    assert Profile.read(result.profile).N == 10
    with pytest.raises(vlatune.InputError, match="No cell is within"):
        run_tune(**options, N=[10, 14], max_ms_per_step=4)


def test_a_slow_policy_is_warned_of_and_then_tuned_at_its_measured_delay(clock, caplog):
    options = {"model": Paced(clock, lambda _: 160), "N": 1, "prompt": "flip", "budget": 10}
    run_tune(**options, **COINS, delay=0)
    assert "would refuse s=2 N=1 here" in caplog.text
    caplog.clear()
    result = run_tune(**options, **COINS, delay="measured", join="wait")
    profile = Profile.read(result.profile)
    assert (profile.delay, profile.prompt, profile.model) == (4, "flip", None)
    assert (profile.join, result.default["join"]) == ("wait", "wait")
    assert "would refuse" not in caplog.text


@pytest.mark.parametrize(
    ("profile", "options", "delay"),
    [("delay = 2\nrate_hz = 50", {}, 2), ("s = 2", {"rate": 50}, 0)],
)
def test_a_policy_too_slow_for_the_given_rate_is_refused(
    clock, monkeypatch, profile, options, delay
):
    Path("p.toml").write_text(profile)
    policy = Paced(clock, lambda _: 48)  # fast enough at its own 20 Hz
    with pytest.raises(vlatune.InputError, match=f"cannot keep a delay of {delay} steps at 50 Hz"):
        served(policy, "p.toml", monkeypatch, **options)


def test_an_arm_tolerates_no_overrun():
    with pytest.raises(vlatune.InputError, match="cannot keep"):
        latency.require_delay(Setting(2, 2, delay=2), 20, [102] * 60, robot_wait_steps=0.5)


def test_a_fast_policy_is_tuned_with_no_delay_on_a_grids_episodes(clock):
    policy = Paced(clock, lambda _: 49, action_kind=None)
    cells_of(policy, N=2)
    result = run_tune(model=policy, N=2, budget=10, **COINS)
    assert (result.chosen["delay"], result.chosen["join"]) == (0, "splice")
    assert len({row[0] for row in stored_episodes("run")}) == 1


def test_the_kind_of_action_is_asked_for_before_the_budget_is_spent(clock):
    policy = Paced(clock, lambda _: 70, action_kind=None)
    options = {"model": policy, "N": 2, "budget": 10, **COINS}
    cells_of(policy, N=2)
    before = stored_episodes("run")
    with pytest.raises(vlatune.InputError, match="--action-kind"):
        run_tune(**options)
    assert stored_episodes("run") == before
    profile = Profile.read(run_tune(**options, action_kind="Position").profile)
    assert (profile.action_kind, profile.delay, profile.join) == ("position", 2, "wait")
    assert policy.spec.action_kind is None
    with pytest.raises(vlatune.InputError, match="action_kind was 'position' and is now 'delta'"):
        run_tune(**options, action_kind="delta")
    with pytest.raises(vlatune.InputError, match="the model states position"):
        run_tune(action_kind="delta")


def test_a_delay_that_no_profile_could_hold_stops_the_tune(clock):
    with pytest.raises(vlatune.InputError, match="give that machine's --delay"):
        run_tune(model=Paced(clock, lambda _: 60_000), N=2, budget=10, **COINS)


def test_tune_does_not_wait_with_a_gripper_that_it_cannot_find(clock):
    """The environment is never reached: only the policy's spec matters here."""
    policy = SimpleNamespace(spec=dataclasses.replace(Paced.spec, action_dim=7))
    latency_meter = SimpleNamespace(measure=lambda _: None, delay=lambda *_, **__: 2)
    session = SimpleNamespace(latency_meter=latency_meter, setup=SimpleNamespace(policy=policy))
    with pytest.raises(vlatune.InputError, match="State `gripper`"):
        tune._measure_at_serving_delays(session, [Setting(2, 2)], TuneOptions.parse({}))


def test_a_profile_that_knew_no_gripper_keeps_the_policys_own(clock, monkeypatch):
    Path("p.toml").write_text("s = 2\ngripper = []")
    assert served(
        Paced(clock, lambda _: 1, gripper=(0,)), "p.toml", monkeypatch
    ).policy.spec.gripper

"""The scheduler, against a policy whose action j of chunk n is 100 n + j."""

import dataclasses

import numpy as np
import pytest

import vlatune
from vlatune.control.phases import Phases
from vlatune.control.scheduler import Hooks, Scheduler
from vlatune.control.setting import Setting
from vlatune.control.tallies import motion_tallies, reversal_rate, seam_jump

pytestmark = pytest.mark.unit

SPEC = vlatune.PolicySpec(horizon=6, action_dim=2, s=3, N=2, action_kind="position", gripper=(1,))


def numbered(n, replan):
    chunk = 100.0 * n + np.arange(SPEC.horizon, dtype=np.float32)[:, None].repeat(2, axis=1)
    return chunk[None].repeat(replan.batch_key.K, axis=0)


def run(setting, ticks, spec=SPEC, policy=numbered, hooks=None, lateness=lambda n: 0):
    """Tick by tick, as a robot would. Gives the actions, and each replan by its tick."""
    scheduler = Scheduler(setting, spec, (0, "task", 0), hooks or Hooks())
    actions, replans, arrival, answer = [], {}, None, None
    for tick in range(ticks):
        if arrival == tick:
            scheduler.receive(answer)
        if scheduler.is_due:
            replans[tick] = scheduler.replan(np.array([tick, 0.0]))
            answer = policy(len(replans), replans[tick])
            arrival = tick + scheduler.delay + lateness(len(replans))
            if arrival == tick:
                scheduler.receive(answer)
        actions.append(scheduler.take(1)[0])
    return np.array(actions), replans


@pytest.mark.parametrize(
    ("knobs", "expected", "observed_at"),
    [
        ({}, [100, 101, 102, 200, 201, 202, 300, 301], [0, 3, 6]),
        ({"join": "wait"}, [100, 101, 102, 200, 201, 202, 300, 301], [0, 3, 6]),
        ({"delay": 2, "join": "wait"}, [100, 101, 102, 102, 102, 200, 201, 202], [0, 3]),
        ({"delay": 2}, [100, 101, 102, 103, 104, 202, 203, 204], [0, 3, 6]),
        ({"delay": 2, "s": 1}, [100, 101, 102, 202, 203, 302, 303, 402], [0, 1, 3, 5, 7]),
        # The old chunk runs out after one step, so only one action of the new is skipped.
        ({"delay": 2, "s": 5}, [100, 101, 102, 103, 104, 105, 105, 201], [0, 5]),
    ],
)
def test_each_way_of_joining(knobs, expected, observed_at):
    actions, replans = run(Setting(**{"s": 3, "N": 2, **knobs}), 8)
    assert (actions[:, 0].tolist(), list(replans)) == (expected, observed_at)


def test_a_late_chunk_is_spliced_by_what_really_ran():
    actions, _ = run(Setting(3, 2, delay=1), 8, lateness=lambda n: n == 2)
    assert actions[:, 0].tolist() == [100, 101, 102, 103, 104, 202, 203, 301]


def test_changes_are_held_by_zeros_with_the_gripper_as_it_was():
    delta = dataclasses.replace(SPEC, action_kind="delta")
    actions, _ = run(Setting(2, 2, delay=2, join="wait"), 5, delta)
    assert actions[1:].tolist() == [[101, 101], [0, 101], [0, 101], [200, 200]]


def test_blending_fades_the_arm_and_never_averages_the_gripper():
    actions, _ = run(Setting(3, 2, join="blend"), 6)
    assert actions[3:, 0] == pytest.approx(np.array([200, 201, 202]) - 97 * np.array([2, 1, 0]) / 3)
    assert actions[3:, 1].tolist() == [200, 201, 202]


def test_rtc_is_guided_toward_what_is_left_of_the_old_chunk():
    _, replans = run(Setting(2, 2, delay=1, join="rtc"), 3)
    assert not replans[0].rtc_target.weights.any()
    assert replans[2].rtc_target.actions[:3, 0].tolist() == [102, 103, 104]
    weights = replans[2].rtc_target.weights
    assert (weights[0], *weights[3:]) == (1, 0, 0, 0)
    assert (np.diff(weights[:4]) < 0).all()


@pytest.mark.parametrize(
    ("select", "expected"), [("first", 9), ("medoid", 5), ("closest", 0), ("mine", 6)]
)
def test_selectors_judge_only_the_part_that_will_run(select, expected):
    def policy(n, replan):
        candidates = np.zeros((5, 6, 2), np.float32)
        if n > 1:
            candidates[:, 1:4, 0] = np.array([9, 0, 5, 6, 4])[:, None]
            candidates[[1, 2], 0] = candidates[[1, 2], 4:] = candidates[[1, 2], :, 1] = 1000
        return candidates

    mine = Hooks(score=lambda candidates, state, plan: -np.abs(candidates[:, 0, 0] - 2 * state[0]))
    setting = Setting(3, 2, delay=1, K=5, select=select)
    actions, replans = run(setting, 5, policy=policy, hooks=mine if select == "mine" else None)
    assert (actions[4, 0], replans[3].noise.shape) == (expected, (5, 6, 2))


def phases(*rules, **more):
    return Setting(3, 2, phases=Phases.parse({"label": "test", "phases": rules, **more}))


def solver_configs(replans):
    return {tick: replan.batch_key.solver_config.N for tick, replan in replans.items()}


def test_the_first_phase_whose_rules_hold_is_used():
    setting = phases(
        {"name": "near", "s": 1, "N": 7, "state": [{"index": 0, "above": 5.5, "below": 7.5}]},
        {"name": "late", "s": 2, "from_step": 3, "until_step": 10, "N": 5},
        {"name": "never", "N": 9},
    )
    assert solver_configs(run(setting, 14)[1]) == {0: 2, 3: 5, 5: 5, 7: 7, 8: 5, 10: 2, 13: 2}


def test_a_function_names_the_phase_and_a_wrong_name_is_an_error():
    setting = phases({"name": "fine", "s": 1, "N": 9})
    hooks = Hooks(choose_phase=lambda step, state, plan: {3: "fine", 7: "fin"}.get(step))
    assert solver_configs(run(setting, 7, hooks=hooks)[1]) == {0: 2, 3: 9, 4: 2}
    with pytest.raises(vlatune.InputError, match="Did you mean 'fine'"):
        run(setting, 8, hooks=hooks)


def test_a_long_chunk_is_cut_short_before_the_gripper_moves():
    def grips_at_step_4(n, replan):
        chunk = np.zeros((1, 6, 2), np.float32)
        chunk[0, :, 1] = np.arange(6) + [0, 3, 4, 5][min(n - 1, 3)] >= 4
        return chunk

    setting = dataclasses.replace(
        phases({"name": "grasp", "s": 1, "N": 9, "gripper_within": 2}), s=6
    )
    assert solver_configs(run(setting, 9, policy=grips_at_step_4)[1]) == {0: 2, 3: 9, 4: 9, 5: 2}


@pytest.mark.parametrize(("rules", "observed_at"), [({}, [0, 1, 2]), ({"from_step": 50}, [0])])
def test_a_grasp_right_at_a_chunks_start_is_not_run_blind(rules, observed_at):
    def grips_at_once(n, replan):
        return (np.arange(6, dtype=np.float32) >= 2)[None, :, None].astype("f4").repeat(2, axis=2)

    setting = phases({"name": "grasp", "s": 1, "gripper_within": 2, **rules})
    assert list(run(setting, 3, policy=grips_at_once)[1]) == observed_at


@pytest.mark.parametrize("seed", range(200))
def test_any_setting_runs_each_action_once_and_in_order_whatever_the_lateness(seed):
    generator = np.random.default_rng(seed)
    s, delay = generator.integers(1, 7), generator.integers(0, 8)
    setting = Setting(s, 2, delay=delay, join=generator.choice(["wait", "splice", "rtc"]))
    late = generator.integers(0, 4, 100) * (np.arange(100) > 1)
    actions, replans = run(setting, 60, lateness=late.__getitem__)
    chunk, index = np.divmod(actions[:, 0], 100)
    moved = np.diff(actions[:, 0], prepend=0) != 0
    assert (np.diff(actions[:, 0]) >= 0).all()
    for n, observed in enumerate(replans, start=1):
        for tick in np.flatnonzero((chunk == n) & moved):
            assert tick >= observed + (delay + late[n]) * (n > 1)
            assert index[tick] == moved[observed:tick].sum()  # its place counts real moves only


def test_standing_still_must_be_stated():
    unstated = dataclasses.replace(SPEC, action_kind=None)
    Setting(3, 2, delay=3).require_fit(unstated)
    for setting in (Setting(4, 2, delay=3), Setting(1, 2, delay=1, join="wait")):
        with pytest.raises(vlatune.InputError, match="action_kind"):
            setting.require_fit(unstated)


def test_seam_jump_and_reversals():
    x = [0, 1, 2, 2, 2, -4, -3, -2, 0]  # two held steps, a jump back of 6, and a jump on of 2
    actions = np.stack([x, np.arange(9) % 2 * 50], axis=1)
    sums = motion_tallies(actions, [(1, 3), (0, 2), (2, 3), (3, 5)], SPEC)
    assert (seam_jump(sums), reversal_rate(sums), sums["held_steps"]) == (4, 2 / 8, 2)

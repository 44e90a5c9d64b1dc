"""Push-T against the stock gym-pusht environment."""

import gym_pusht  # noqa: F401  registers the environment
import gymnasium
import numpy as np
import pymunk
import pytest
from helpers import run_grid, stored_episodes

import vlatune
from vlatune.envs.pusht.env import PushT


@pytest.fixture
def fixed_shape_order(monkeypatch):
    """Stock keeps the T's halves in a set, whose changing order moves a reward's last bit."""
    unordered = pymunk.Body.shapes.fget
    in_order = property(lambda body: sorted(unordered(body), key=lambda shape: -shape.area))
    monkeypatch.setattr(pymunk.Body, "shapes", in_order)


def stock(obs_type="state"):
    return gymnasium.make("gym_pusht/PushT-v0", obs_type=obs_type, disable_env_checker=True)


def shoving(generator, state):
    """Mostly at the block, which ends up against the walls; sometimes off the table."""
    if generator.random() < 0.1:
        return np.float32(generator.uniform(-50, 560, 2))
    return np.float32(state[2:4] + generator.normal(0, 50, 2))


def compare_with_stock(seeds, reward_tolerance):
    ours, theirs, generator, rewards = PushT(), stock(), np.random.default_rng(0), set()
    for seed in seeds:
        state, _ = theirs.reset(seed=seed)
        assert np.array_equal(ours.reset(vlatune.Episode("pusht", seed, 0), ()).state, state)
        for _ in range(300):
            action = shoving(generator, state)
            state, reward, solved, _, _ = theirs.step(action)
            step = ours.step(action, ())
            assert np.array_equal(step.state, state)
            assert abs(step.reward - reward) <= reward_tolerance
            assert step.success == solved
            rewards.add(reward)
    assert len(rewards) > 10 * len(seeds)  # the block did cross the goal


def test_states_and_rewards_are_stocks_bit_for_bit(fixed_shape_order):
    compare_with_stock(range(30), reward_tolerance=0)


def test_untouched_stock_differs_by_no_more_than_it_does_from_itself():
    compare_with_stock(range(30, 45), reward_tolerance=1e-15)


def test_images_are_stocks_and_are_rendered_only_after_the_last_action():
    ours, theirs = PushT(), stock("pixels")
    first = ours.reset(vlatune.Episode("pusht", 3, 0), ("image",))
    assert np.array_equal(first.images["image"], theirs.reset(seed=3)[0])
    actions = np.float32(first.state[2:4] + np.random.default_rng(0).normal(0, 40, (20, 2)))
    *blind, last = ours.run(actions, ("image",))
    assert not any(step.images for step in blind)
    assert np.array_equal(last.images["image"], [theirs.step(a)[0] for a in actions][-1])


def test_a_sweeps_episodes_replay_in_stock(fixed_shape_order):
    result = run_grid(s=7, N=10, episodes=16)
    theirs, rows = stock(), stored_episodes(result.run)
    for _, _, episode, success, reward, steps, replans, actions, rewards in rows:
        theirs.reset(seed=episode)
        replay = [theirs.step(action) for action in np.frombuffer(actions, "<f4").reshape(-1, 2)]
        _, expected, solved, cut_off, _ = zip(*replay, strict=True)
        assert np.array_equal(np.frombuffer(rewards, "<f8"), expected)
        assert (success, reward, steps) == (solved[-1], max(expected), len(replay))
        assert not any(solved[:-1])
        assert solved[-1] or cut_off[-1]
        assert replans == -(-steps // 7)
    (cell,) = result.cells
    assert 0 < cell.successes == sum(row[3] for row in rows) < 16
    assert cell.reward == pytest.approx(np.mean([row[4] for row in rows]))

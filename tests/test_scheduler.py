import itertools

import numpy as np
import pytest

from vlatune.control.scheduler import Scheduler, Setting
from vlatune.flow.noise import Noise


def draws(mode, seed=0, task="a", episode=0):
    stream = Noise.parse(mode).draws((100, 10), seed, task, episode)
    return np.array(list(itertools.islice(stream, 3)))


def test_it_executes_the_first_s_actions_and_then_replans():
    scheduler = Scheduler(Setting(s=3, N=2, solver="heun"), itertools.count())
    assert len(scheduler.take(10)) == 0
    assert scheduler.replan() == ((2, "heun"), 0)
    scheduler.receive(np.arange(8)[:, None])
    assert [scheduler.take(2).ravel().tolist() for _ in range(3)] == [[0, 1], [2], []]
    assert scheduler.replan().noise == 1


def test_fresh_noise_is_standard_normal_and_new_at_each_replan():
    fresh = draws("fresh")
    assert fresh.dtype == np.float32
    assert (fresh.mean(), fresh.std()) == pytest.approx((0, 1), abs=0.06)
    assert np.abs(np.corrcoef(fresh.reshape(3, -1)) - np.eye(3)).max() < 0.12


def test_frozen_and_scaled_noise_come_from_the_same_draws():
    fresh = draws("fresh")
    assert np.array_equal(draws("Frozen"), fresh[[0, 0, 0]])
    assert np.array_equal(draws("scaled: 0.5"), fresh / 2)


@pytest.mark.parametrize("change", [{"seed": 1}, {"task": "b"}, {"episode": 1}])
def test_noise_belongs_to_its_episode(change):
    assert np.array_equal(draws("fresh", **change), draws("fresh", **change))
    assert not np.array_equal(draws("fresh", **change), draws("fresh"))

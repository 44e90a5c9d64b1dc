import itertools

import numpy as np
import pytest

from vlatune.flow.noise import Noise

pytestmark = pytest.mark.unit


def draws(mode, seed=0, task="a", episode=0):
    stream = Noise.parse(mode).draws((100, 10), seed, task, episode)
    return np.array(list(itertools.islice(stream, 3)))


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

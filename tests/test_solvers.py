import math

import numpy as np
import pytest
import torch
from own_policies import Gaussian

import vlatune
from vlatune.flow.solvers import SolverConfig, integrate

pytestmark = pytest.mark.unit

OBS = vlatune.Observation(state=np.zeros((2, 1)))
# The output's standard deviation over σ, worked out in closed form.
SETTINGS = [("euler", N) for N in (1, 2, 4, 10, 50)] + [("midpoint", 1), ("heun", 1)]
RATIOS = {
    0.1: [0, 0.09901, 0.28130, 0.61725, None, 0.19802, 5.0],
    0.5: [0, 0.40000, 0.68108, 0.86157, 0.97079, 0.8, 1.0],
    1.0: [0, 0.50000, 0.72000, 0.87898, 0.97462, 1.0, 0.5],
}


@pytest.mark.parametrize(
    ("sigma", "solver", "N", "ratio"),
    [
        (sigma, *setting, ratio)
        for sigma, ratios in RATIOS.items()
        for setting, ratio in zip(SETTINGS, ratios, strict=True)
        if ratio is not None
    ],
)
def test_gaussian_keeps_its_mean_and_narrows_by_the_exact_ratio(sigma, solver, N, ratio):
    policy = Gaussian()
    policy.sigma = sigma
    noise = np.stack([np.ones((4, 1)), -np.ones((4, 1))])
    up, down = policy.sample(OBS, N, solver, noise=noise)
    assert (up + down) / 2 == pytest.approx(policy.mean, abs=1e-6)
    assert (up - down) / 2 / sigma == pytest.approx(ratio, abs=1e-5)


@pytest.mark.parametrize(("solver", "order"), [("euler", 1), ("midpoint", 2), ("heun", 2)])
def test_order_of_convergence(solver, order):
    def velocity(x, t):
        return -(x**2) * math.cos(3 * t)

    start = torch.tensor([0.7], dtype=torch.float64)
    exact = 1 / (1 / 0.7 - math.sin(3) / 3)
    coarse, fine = (
        integrate(velocity, start, SolverConfig(N, solver)).item() - exact for N in (400, 800)
    )
    assert math.log2(coarse / fine) == pytest.approx(order, abs=0.05)


@pytest.mark.parametrize(
    ("solver", "times"),
    [("euler", [1, 0.5]), ("midpoint", [1, 0.75, 0.5, 0.25]), ("heun", [1, 0.5, 0.5, 0])],
)
def test_the_stated_nfe_is_the_number_of_real_calls(solver, times):
    seen = []

    class Counting(Gaussian):
        def velocity(self, context, x, t):
            seen.append(t.tolist())
            return x

    Counting().sample(OBS, 2, solver)
    assert seen == [[t, t] for t in times]
    assert SolverConfig(2, solver).nfe == len(seen)

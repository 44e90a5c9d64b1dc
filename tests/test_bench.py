"""With a clock and an energy counter that only the policy moves, every figure is known."""

from types import SimpleNamespace

import pynvml
import pytest
import torch
from helpers import LINE, run_grid, run_json

import vlatune
from vlatune.backends import energy
from vlatune.commands import bench

pytestmark = pytest.mark.unit

CLOCK = SimpleNamespace(now=0.0)


class Metered(vlatune.FlowBackend):
    spec = vlatune.PolicySpec(4, 1, 2, 5, state_dim=2)

    def encode(self, obs):
        CLOCK.now += 0.007
        return torch.tensor(obs.state)

    def velocity(self, context, x, t):
        CLOCK.now += 0.002
        return x


@pytest.fixture
def metered(monkeypatch):
    clock = SimpleNamespace(perf_counter=lambda: CLOCK.now, monotonic=lambda: CLOCK.now)
    for module in (bench, energy):
        monkeypatch.setattr(module, "time", clock)


def test_the_parts_add_up_for_each_depth(metered):
    options = bench.BenchOptions.parse({"N": "1,3", "solver": "euler,heun", "batch": 8})
    result = bench.run_bench(options, Metered())
    assert [row.p50_ms for row in result.rows] == pytest.approx([9, 11, 13, 19])
    for row in result.rows:
        assert (row.prefix_ms, row.step_ms) == pytest.approx((7, 2))
        assert (row.preprocessing_ms, row.joules) == (None, None)
    assert result.throughput[0].observations_per_second == pytest.approx(8 / 0.013)


def test_energy_is_the_counters_rise_over_the_calls(metered, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="ab"))
    policy, obs = Metered(), vlatune.Observation([[0, 0]])
    for name, fake in {
        "nvmlInit": int,
        "nvmlShutdown": int,
        "nvmlDeviceGetHandleByUUID": {"GPU-ab": 300}.__getitem__,
        "nvmlDeviceGetTotalEnergyConsumption": lambda watts: CLOCK.now * watts * 1000,
    }.items():
        monkeypatch.setattr(pynvml, name, fake)
    assert energy.joules_per_call(lambda: policy.sample(obs), "cuda") == pytest.approx(0.017 * 300)

    def unsupported(card):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, "nvmlDeviceGetTotalEnergyConsumption", unsupported)
    assert energy.joules_per_call(lambda: policy.sample(obs), "cuda") is None


@pytest.mark.usefixtures("in_process_workers")
def test_a_grid_amortizes_energy_over_s(monkeypatch):
    monkeypatch.setattr("vlatune.sweep.timing.joules_per_call", lambda *_: 6.0)
    result = run_grid(model=Metered(), env=LINE, s="2,4", N=1, episodes=1, workers=1)
    assert [cell.joules_per_step for cell in result.cells] == [3, 1.5]


def test_the_command_times_each_stage_of_the_shipped_policy():
    found = run_json("bench", "--N", "2,10", "--seconds", 0)
    assert [(row["N"], row["calls"]) for row in found["rows"]] == [(2, 3), (10, 3)]
    assert all(found["rows"][0][f"{part}_ms"] > 0 for part in ("preprocessing", "prefix", "step"))
    assert [row["batch"] for row in found["throughput"]] == [1, 8, 32]

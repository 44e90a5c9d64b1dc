"""The CUDA path as far as a CPU can run it: tracing, buckets and the check against eager."""

import numpy as np
import pytest
import torch

import vlatune
from vlatune.networks import compiled


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that torch hands to its compiler. With `fullgraph`, a break would raise."""
    found = []
    torch.compiler.reset()
    monkeypatch.setattr(compiled, "COMPILER", lambda graph, _: found.append(graph) or graph.forward)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "compiled")
    return found


@pytest.mark.parametrize("name", ["pi0 relative", "pi05 relative", "groot libero"])
def test_no_prompt_depth_or_solver_compiles_after_warm_up(
    name, checkpoint, stock, graphs, monkeypatch
):
    eager = vlatune.load(checkpoint(name), "cpu")
    monkeypatch.setenv("VLATUNE_COMPILE", "on")
    policy, warm = vlatune.load(checkpoint(name), "cpu"), len(graphs)
    assert 2 <= warm <= 6  # the prefix and the step: as first seen, then with free lengths

    def compare(rows, prompt, size, *depth):
        fields = stock.observation(policy.spec.cameras, policy.spec.state_dim, size, rows)
        obs = vlatune.Observation(**fields | {"prompt": [prompt] * rows})
        noise = np.random.default_rng(rows).standard_normal((rows, *policy.spec.noise_shape))
        ours, theirs = (one.sample(obs, *depth, noise=noise) for one in (policy, eager))
        assert np.abs(ours - theirs).max() < 1e-4

    for words, depth in enumerate([(1, "euler"), (10, "euler"), (3, "heun"), (2, "midpoint")]):
        compare(1, "open the drawer " * (2 * words), (200, 200 + 90 * words), *depth)
    assert len(graphs) == warm
    if name.startswith("pi05"):
        compare(3, "close it", (64, 64), 2, "euler")  # padded to 4
        monkeypatch.setattr(compiled, "Capture", None)  # its state moves it between buckets
        for spread in (0.01, 1, 100):
            obs = policy.example("close it")
            policy.sample(vlatune.Observation(obs.state - spread, obs.images, obs.prompt), 1)


def test_a_compiled_network_that_disagrees_is_an_error(checkpoint, graphs, monkeypatch):
    def faulty(graph, _):
        return lambda *inputs: [x * 1.1 if x.is_floating_point() else x for x in graph(*inputs)]

    monkeypatch.setattr(compiled, "COMPILER", faulty)
    monkeypatch.setenv("VLATUNE_COMPILE", "on")
    with pytest.raises(vlatune.RunError, match="disagrees with the eager one"):
        vlatune.load(checkpoint("pi05 relative"), "cpu")


def test_a_result_outlives_the_next_call_and_padding_never_shows(graphs):
    double = compiled.Replayed(
        lambda x, by: x * by, torch.float32, compiled.Arena(torch.device("cpu"))
    )
    first = double(torch.arange(4.0), by=torch.tensor([2.0]))
    second = double(torch.ones(3), by=torch.tensor([5.0]))
    assert (first.tolist(), second.tolist(), len(graphs)) == ([0, 2, 4, 6], [5, 5, 5], 1)

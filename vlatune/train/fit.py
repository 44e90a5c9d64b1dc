"""The training loop, and the flow-matching loss."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from vlatune.errors import RunError
from vlatune.networks.mlp import FlowMlp
from vlatune.spec import Array
from vlatune.train.demos import Demos

BATCH = 256
LEARNING_RATE = 2e-3
WARMUP_STEPS = 200
EXAMPLES_FOR_UNITS = 50_000


def flow_loss(network: FlowMlp, state: Tensor, chunk: Tensor) -> Tensor:
    """Regress the velocity of the straight line from the chunk (t = 0) to noise (t = 1)."""
    target = network.normalise(state, chunk)
    noise, t = torch.randn_like(target), torch.rand_like(state[:, 0])
    x = target.lerp(noise, t[:, None, None])
    return F.mse_loss(network.velocity(network.encode(state), x, t), noise - target)


def fit(network: FlowMlp, demos: Demos, horizon: int, steps: int) -> Iterator[float]:
    """Train `network` in place, from torch's global generator, and yield each step's loss."""

    def examples(rows: Array) -> tuple[Tensor, Tensor]:
        state, chunk = demos.state[rows], demos.chunks(rows, horizon)
        return network.frame.augment(torch.from_numpy(state), torch.from_numpy(chunk))

    network.fit_units(*examples(torch.randperm(len(demos))[:EXAMPLES_FOR_UNITS].numpy()))
    optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), fused=True)
    warmup = min(WARMUP_STEPS, steps / 10)
    for step in range(steps):
        # Falling to zero over the second half averages the weights, as a moving average would.
        share = min(1, (step + 1) / warmup, 2 * (1 - step / steps))
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * share
        loss = flow_loss(network, *examples(torch.randint(len(demos), (BATCH,)).numpy()))
        if not loss.isfinite():
            raise RunError(
                f"The loss became NaN at step {step}. Look for extreme values in the data."
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()

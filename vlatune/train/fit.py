"""The training loop, and the flow-matching loss."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional as F

from vlatune.errors import RunError
from vlatune.networks.mlp import FlowMlp, Senses
from vlatune.train.examples import Examples

BATCH = 256
DRAWS_A_PICTURE = 4  # an eye costs far more than the rest, so each encoding serves several draws
LEARNING_RATE = 2e-3
WARMUP_STEPS = 200
EXAMPLES_FOR_UNITS = 50_000


def flow_loss(network: FlowMlp, senses: Senses, chunk: Tensor) -> Tensor:
    """Regress the velocity of the straight line from the chunk (t = 0) to noise (t = 1)."""
    draws = BATCH // len(chunk)
    target = network.normalise(senses.state, chunk).repeat(draws, 1, 1)
    noise, t = torch.randn_like(target), torch.rand(len(target))
    x = target.lerp(noise, t[:, None, None])
    encoded = network.encode(senses).repeat(draws, 1)
    return F.mse_loss(network.velocity(encoded, x, t), noise - target)


def fit(network: FlowMlp, examples: Examples, steps: int) -> Iterator[float]:
    """Train `network` in place, from torch's global generator, and yield each step's loss."""
    rows = torch.randperm(len(examples))[:EXAMPLES_FOR_UNITS]
    network.fit_units(*network.frame.augment(examples.senses.state[rows], examples.chunks(rows)))
    batch = BATCH // DRAWS_A_PICTURE if network.eyes else BATCH
    optimizer = torch.optim.AdamW(network.parameters(), betas=(0.9, 0.99), fused=True)
    warmup = min(WARMUP_STEPS, steps / 10)
    for step in range(steps):
        # Falling to zero over the second half averages the weights, as a moving average would.
        share = min(1, (step + 1) / warmup, 2 * (1 - step / steps))
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * share
        loss = flow_loss(network, *examples.draw(batch, network.frame))
        if not loss.isfinite():
            raise RunError(
                f"The loss became NaN at step {step}. Look for extreme values in the data."
            )
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()

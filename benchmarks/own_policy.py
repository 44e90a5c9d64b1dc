"""A stand-in for a user's own Push-T policy, in plain torch and not tuned for vlatune."""

import torch
from torch import nn

import vlatune

WIDTH = 384


class Policy(vlatune.FlowBackend):
    """An untrained residual MLP of 0.9 M parameters. Its actions scatter round the block."""

    spec = vlatune.PolicySpec(horizon=24, action_dim=2, s=8, N=10)

    def __init__(self):
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(5 + 48 + 1, WIDTH), nn.Linear(WIDTH, 48)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))
            for _ in range(3)
        )

    def encode(self, obs):
        return torch.from_numpy(obs.state)

    def velocity(self, state, x, t):
        hidden = self.first(torch.cat([state / 512, x.flatten(1), t[:, None]], dim=1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.last(hidden).view_as(x)

    def decode(self, state, x):
        return (state[:, None, 2:4] + 40 * x).clamp(0, 512)

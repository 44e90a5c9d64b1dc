"""Policies for benchmarks/serve_speed.py. They take LIBERO's two cameras."""

import time

import torch

import vlatune


class Instant(vlatune.FlowBackend):
    spec = vlatune.PolicySpec(50, 7, 5, 1, ("image", "wrist_image"), state_dim=8)

    def encode(self, obs):
        return torch.from_numpy(obs.state)

    def velocity(self, state, x, t):
        return x


class Slow(Instant):
    """A call takes 60 ms and leaves the processor free, as one on a GPU does."""

    def encode(self, obs):
        time.sleep(0.06)
        return super().encode(obs)

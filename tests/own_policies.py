"""Policies as a user would write them, for the tests to name as own_policies.py:Name."""

import dataclasses
import os
import time
from pathlib import Path

import numpy as np
import torch

import vlatune


class Gaussian(vlatune.FlowBackend):
    """The exact flow to actions drawn from N(mean, sigma²)."""

    spec = vlatune.PolicySpec(horizon=4, action_dim=1, s=2, N=10)
    mean, sigma = 0.3, 0.5

    def encode(self, obs):
        return torch.full((len(obs.state), 1, 1), self.mean)

    def velocity(self, mean, x, t):
        t = t[:, None, None]
        variance = t**2 + (1 - t) ** 2 * self.sigma**2
        return (t - (1 - t) * self.sigma**2) / variance * (x - (1 - t) * mean) - mean


class Chatty(Gaussian):
    def __init__(self):
        print("loading")
        os.write(1, b"native chatter\n")


class Tunable(Gaussian):
    """Changes with $MEAN, as one whose weights lie in another file would."""

    def __init__(self):
        self.mean = float(os.environ["MEAN"])


class NanLater(Gaussian):
    """Sound near the start, and NaN in the far task."""

    def encode(self, obs):
        return torch.from_numpy(obs.state[:, :1, None] + 1).sqrt() / 2 + 0.5


class Large(Gaussian):
    spec = dataclasses.replace(Gaussian.spec, large=True)


class Counting(Gaussian):
    """An action is 100 times the size of its batch, plus its place in the chunk."""

    def decode(self, mean, x):
        return 0 * x + 100 * len(x) + torch.arange(4.0)[:, None]


class WrongState(Gaussian):
    def encode(self, obs):
        return (torch.from_numpy(obs.state) @ torch.ones(8, 1))[:, None]


class StillTraining(Gaussian):
    def encode(self, obs):
        state = torch.from_numpy(obs.state[:, :1, None])
        return state - state.mean()  # as batch norm does before .eval()


class WrongCamera(Gaussian):
    spec = vlatune.PolicySpec(horizon=4, action_dim=2, s=2, N=10, cameras=("wrist",))


class Velocities(Gaussian):
    spec = vlatune.PolicySpec(horizon=4, action_dim=2, s=2, N=10, action_meaning="velocity")


class Seeing(Gaussian):
    spec = vlatune.PolicySpec(horizon=8, action_dim=2, s=8, N=2, cameras=("image",))

    def encode(self, obs):
        return torch.from_numpy(obs.images["image"]).float().mean(dim=(1, 2, 3))[:, None, None]


class Stashing(Gaussian):
    """Keeps its context on `self` between calls, which threads must not mix up."""

    spec = vlatune.PolicySpec(horizon=4, action_dim=2, s=4, N=10)

    def encode(self, obs):
        self.block = torch.from_numpy(obs.state[:, None, 2:4])
        return self.block

    def decode(self, context, x):
        assert (self.block[:, None] == context[None]).all(dim=3).any(dim=0).all()
        return x


class Still(Gaussian):
    """LIBERO's sizes, with a camera named as lerobot names it and one that nothing else has."""

    spec = vlatune.PolicySpec(horizon=110, action_dim=7, s=110, N=1, cameras=("top", "image2"))
    mean, sigma = 0.0, 0.01


class Swinging(Gaussian):
    """Pushes a car the way that it is already rolling."""

    def encode(self, obs):
        return torch.from_numpy(obs.state[:, 1:, None]).sign()


class Tube(Gaussian):
    """Moves 1 a step along x. Each sample is shifted by 2 z across, by more along, and grips."""

    spec = vlatune.PolicySpec(4, 3, s=3, N=1, gripper=(2,), action_kind="position")

    def velocity(self, mean, x, t):
        return 0 * x

    def decode(self, context, x):
        steps = torch.arange(4.0)[:, None] * torch.tensor([1.0, 0, 0])
        return steps + x[:, :1] * torch.tensor([50.0, 2, 1000])


class Echo(Gaussian):
    """Its actions show what it was given: the state, each camera's corner, the prompt's length."""

    def encode(self, obs):
        if any(prompt == "fail" for prompt in obs.prompt):
            raise KeyError("a secret of the server's")
        if obs.prompt[0].startswith("wait"):
            Path("waiting").touch()
            while not Path(obs.prompt[0]).exists():
                time.sleep(0.01)
        seen = sum(
            w * obs.images[name][:, 0, -1, 1] / 1.0 for w, name in enumerate(self.spec.cameras, 1)
        )
        told = np.array([len(prompt) for prompt in obs.prompt])
        rows = [obs.state[:, : self.spec.action_dim], seen + 0 * told, told, obs.state[:, -1]]
        rows = [np.broadcast_to(row.reshape(len(obs), -1), rows[0].shape) for row in rows]
        return torch.tensor(np.stack(rows, axis=1), dtype=torch.float32)

    def decode(self, shown, x):
        return shown


class LiberoEcho(Echo):
    spec = vlatune.PolicySpec(4, 7, s=2, N=2, cameras=("image", "image2"), state_dim=8, large=True)


class DroidEcho(Echo):
    cameras = ("exterior_image_1_left", "wrist_image_left")
    spec = vlatune.PolicySpec(4, 8, s=2, N=2, cameras=cameras, state_dim=8)


class AlohaEcho(Echo):
    spec = vlatune.PolicySpec(4, 14, s=2, N=2, cameras=("cam_high", "left_camera"), state_dim=14)

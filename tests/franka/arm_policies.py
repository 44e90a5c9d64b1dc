"""Policies for a slow arm at 5 Hz."""

import dataclasses
from pathlib import Path

import torch

import vlatune
from vlatune.robot.franka.file import ACTIONS, GRIPPER


class Sway(vlatune.FlowBackend):
    """Turns the base one way and the other, and shuts the gripper. A file can make it misbehave."""

    spec = vlatune.PolicySpec(
        horizon=8,
        action_dim=8,
        s=2,
        N=1,
        state_dim=8,
        rate_hz=5,
        action_meaning=ACTIONS["joint_velocity"] + GRIPPER,
    )

    def encode(self, obs):
        return torch.tensor(obs.state)

    def velocity(self, context, x, t):
        return torch.zeros_like(x)

    def decode(self, context, x):
        actions = torch.zeros_like(x)
        actions[..., 0] = 0.1 * (0.3 - context[:, :1]).sign()
        actions[..., 7] = 1
        return actions * (torch.nan if Path("nan").exists() else 1)


class Watching(Sway):
    spec = dataclasses.replace(Sway.spec, cameras=("wrist",))


class Fidgeting(Sway):
    def decode(self, context, x):
        actions = super().decode(context, x)
        actions[:, 1::2, 7] = 0
        return actions


class Silent(Sway):
    spec = vlatune.PolicySpec(8, 8, 2, 1)

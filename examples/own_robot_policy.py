"""A hand-written policy for the arm in own_robot.py.

It has a file of its own because the control process imports the driver's file, and needs no torch.
"""

import torch

import vlatune

GOAL = torch.tensor([60.0, 0.0, 90.0])  # degrees


class GoToPose(vlatune.FlowBackend):
    """Each chunk of joint targets leads from the present angles toward `GOAL`."""

    spec = vlatune.PolicySpec(
        horizon=8,
        action_dim=3,
        s=4,
        N=2,
        state_dim=3,
        rate_hz=10,
        action_meaning="base, shoulder, elbow",  # the driver's joint names, in order
    )

    def encode(self, obs):
        """Return the chunk [B, H, 3] that the flow leads to."""
        angles = torch.tensor(obs.state)[:, None]
        progress = torch.linspace(0.1, 0.8, self.spec.horizon)[:, None]
        return angles + progress * (GOAL - angles)

    def velocity(self, chunk, x, t):
        """Flow in a straight line from noise, at t = 1, to the chunk, at t = 0."""
        return (x - chunk) / t[:, None, None]

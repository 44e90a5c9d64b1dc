"""What schedulers ask of a policy, a batch at a time."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlatune.control.scheduler import Replan
from vlatune.control.setting import Call
from vlatune.flow.guidance import Guide, guide_from
from vlatune.flow.solvers import Depth
from vlatune.spec import Array, Observation, PolicySpec


class Request(NamedTuple):
    """Observations that wait for chunks, all at one depth."""

    depth: Depth
    obs: Observation
    noise: Array  # [B, K, *noise_shape]
    guide: Guide | None = None
    must_repeat: bool = False  # to the bit, if the policy can, at the cost of a padded batch

    @property
    def call(self) -> Call:
        return Call(self.depth, self.noise.shape[1], self.guide is not None)

    def take(self, rows: Array) -> "Request":
        guide = self.guide and Guide(*(part[rows] for part in self.guide))
        return self._replace(obs=self.obs.take(rows), noise=self.noise[rows], guide=guide)


def request_for(obs: Observation, replans: Sequence[Replan]) -> Request:
    """One row for each of `replans`, which share their call."""
    guides = [replan.guide for replan in replans if replan.guide]
    guide = Guide(*map(np.array, zip(*guides, strict=True))) if guides else None
    if replans[0].past_actions is not None:
        obs = dataclasses.replace(obs, past_actions=np.array([r.past_actions for r in replans]))
    return Request(replans[0].call.depth, obs, np.array([r.noise for r in replans]), guide)


def trial_request(call: Call, obs: Observation, policy: PolicySpec) -> Request:
    """One that costs what a scheduler's would, for warming up and timing."""
    noise = np.random.default_rng(0).standard_normal((call.K, *policy.noise_shape), np.float32)
    guide = guide_from(np.empty(0), 0, (policy.horizon, policy.action_dim))
    return request_for(obs, [Replan(call, noise, guide if call.is_guided else None)] * len(obs))


def batch_rows(chunks: int, K: int) -> int:
    """The observations in a batch of about so many chunks."""
    return max(chunks // K, 1)

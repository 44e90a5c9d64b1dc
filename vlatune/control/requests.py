"""What schedulers ask of a policy, a batch at a time."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlatune.control.scheduler import Replan
from vlatune.control.setting import BatchKey
from vlatune.flow.guidance import RtcTarget, make_rtc_target
from vlatune.flow.solvers import SolverConfig
from vlatune.spec import Array, Observation, PolicySpec


class InferenceRequest(NamedTuple):
    """Observations that wait for chunks, all at one depth."""

    solver_config: SolverConfig
    obs: Observation
    noise: Array  # [B, K, *noise_shape]
    rtc_target: RtcTarget | None = None
    deterministic: bool = False  # to the bit, if the policy can, at the cost of a padded batch

    @property
    def call(self) -> BatchKey:
        return BatchKey(self.solver_config, self.noise.shape[1], self.rtc_target is not None)

    def take(self, rows: Array) -> "InferenceRequest":
        rtc_target = self.rtc_target and RtcTarget(*(part[rows] for part in self.rtc_target))
        return self._replace(obs=self.obs.take(rows), noise=self.noise[rows], rtc_target=rtc_target)


def build_request(obs: Observation, replans: Sequence[Replan]) -> InferenceRequest:
    """One row for each of `replans`, which share their call."""
    rtc_targets = [replan.rtc_target for replan in replans if replan.rtc_target]
    rtc_target = RtcTarget(*map(np.array, zip(*rtc_targets, strict=True))) if rtc_targets else None
    if replans[0].past_actions is not None:
        obs = dataclasses.replace(obs, past_actions=np.array([r.past_actions for r in replans]))
    return InferenceRequest(
        replans[0].call.solver_config, obs, np.array([r.noise for r in replans]), rtc_target
    )


def dummy_request(call: BatchKey, obs: Observation, policy: PolicySpec) -> InferenceRequest:
    """One that costs what a scheduler's would, for warming up and timing."""
    noise = np.random.default_rng(0).standard_normal((call.K, *policy.noise_shape), np.float32)
    rtc_target = make_rtc_target(np.empty(0), 0, (policy.horizon, policy.action_dim))
    return build_request(
        obs, [Replan(call, noise, rtc_target if call.is_guided else None)] * len(obs)
    )


def observations_per_batch(chunks: int, K: int) -> int:
    """The observations in a batch of about so many chunks."""
    return max(chunks // K, 1)

"""GR00T's statistics, which come in named groups of dimensions: an arm, a gripper."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vlatune.errors import InputError, match_choice
from vlatune.models.transforms.actions import AddState, ComposePose, LiberoGripper
from vlatune.models.transforms.normalization import Normalizer, checked_statistic
from vlatune.spec import ModalityGroups


@dataclass(frozen=True)
class GroupStatistics:
    modalities: Mapping[str, Any]
    statistics: Mapping[str, Any]
    percentiles: bool
    relative: bool

    def spans(self, modality: str) -> dict[str, range]:
        """The dimensions of each group."""
        spans, start = {}, 0
        for key in self.modalities[modality]["modality_keys"]:
            spans[key] = range(start, start := start + self._bounds(modality, key)[0].shape[-1])
        return spans

    def named(self, libero_gripper: bool) -> ModalityGroups:
        state, action = (self.spans(modality).items() for modality in ("state", "action"))
        sizes = ({key: len(span) for key, span in spans} for spans in (state, action))
        return ModalityGroups(next(sizes), next(sizes), libero_gripper)

    def gripper(self) -> tuple[int, ...]:
        spans = self.spans("action").items()
        return tuple(index for key, span in spans if "gripper" in key.lower() for index in span)

    def state_scaling(self, clip: bool) -> Normalizer:
        bounds = [self._bounds("state", key) for key in self.spans("state")]
        low, high = (torch.cat(side) for side in zip(*bounds, strict=True))
        return Normalizer.between(self._mode, low, high - low, clip)

    def action_scaling(self, horizon: int) -> Normalizer:
        """By chunk index: a relative group's range grows along the chunk."""
        relative = self._relative_groups()
        bounds = [
            self._bounds("relative_action" if key in relative else "action", key)
            for key in self.spans("action")
        ]
        low, high = (
            torch.cat(
                [torch.atleast_2d(part)[:horizon].expand(horizon, -1) for part in side], dim=1
            )
            for side in zip(*bounds, strict=True)
        )
        return Normalizer.between(self._mode, low, high - low, clip=True)

    def action_steps(self, libero_gripper: bool) -> list[nn.Module]:
        actions, states = self.spans("action"), self.spans("state")
        steps: list[nn.Module] = []
        for key, config in self._relative_groups().items():
            anchor = states[match_choice("state group", config.get("state_key") or key, states)]
            kind = str(config.get("type")).lower(), str(config.get("format")).lower()
            if kind[0] == "non_eef":
                steps.append(AddState(actions[key], anchor, anchor.stop))
            elif kind in (("eef", "xyz_rot6d"), ("eef", "xyz+rot6d")):
                steps.append(ComposePose(actions[key].start, anchor.start))
            else:
                raise InputError(
                    f"Its action {key} is relative in a way that vlatune cannot undo: {kind}."
                )
        if libero_gripper:
            steps.append(
                LiberoGripper(actions[match_choice("action group", "gripper", actions)].start)
            )
        return steps

    @property
    def _mode(self) -> str:
        return "q01 and q99" if self.percentiles else "min and max"

    def _relative_groups(self) -> dict[str, Mapping[str, Any]]:
        action = self.modalities["action"]
        configs = zip(action["modality_keys"], action.get("action_configs") or (), strict=False)
        return {
            k: c for k, c in configs if self.relative and str(c.get("rep")).lower() == "relative"
        }

    def _bounds(self, modality: str, key: str) -> tuple[Tensor, Tensor]:
        by_percentile = self.percentiles and modality != "relative_action"
        low, high = ("q01", "q99") if by_percentile else ("min", "max")
        group = self.statistics.get(modality, {}).get(key, {})
        if low not in group or high not in group:
            raise InputError(f"It lacks the statistics {low} and {high} of {modality} {key}.")
        return checked_statistic(group[low]), checked_statistic(group[high])

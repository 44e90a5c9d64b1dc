"""Builds GR00T's normalizers and action transforms from a checkpoint's statistics.

GR00T divides each modality ("state" or "action") into named groups of dimensions, such as an arm
and a gripper. Each group has its own statistics, and a vector is its groups joined in order.
"""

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
    """The state and action groups of one robot, with their statistics."""

    modalities: Mapping[str, Any]  # GR00T's modality config, which lists the groups
    statistics: Mapping[str, Any]  # by modality, then group, then name, such as "min"
    percentiles: bool  # normalize by the 1st and 99th percentiles, and not by min and max
    relative: bool  # the action groups that are marked as relative are relative to the state

    def spans(self, modality: str) -> dict[str, range]:
        """Return the indices that each group takes up in the modality's vector."""
        spans = {}
        start = 0
        for group in self.modalities[modality]["modality_keys"]:
            low, _ = self._bounds(modality, group)
            stop = start + low.shape[-1]
            spans[group] = range(start, stop)
            start = stop
        return spans

    def modality_groups(self, libero_gripper: bool) -> ModalityGroups:
        """Return the groups' names and sizes, which the messages of GR00T's clients need."""
        state_sizes = {group: len(span) for group, span in self.spans("state").items()}
        action_sizes = {group: len(span) for group, span in self.spans("action").items()}
        return ModalityGroups(state_sizes, action_sizes, libero_gripper)

    def gripper(self) -> tuple[int, ...]:
        """Return the action indices of every group that has "gripper" in its name."""
        indices: list[int] = []
        for group, span in self.spans("action").items():
            if "gripper" in group.lower():
                indices.extend(span)
        return tuple(indices)

    def state_normalizer(self, clip: bool) -> Normalizer:
        """Return the state's normalizer."""
        bounds = [self._bounds("state", group) for group in self.spans("state")]
        return self._normalizer(bounds, clip)

    def action_normalizer(self, horizon: int) -> Normalizer:
        """Return the actions' normalizer, with statistics [horizon, action_dim].

        Each action of a chunk has its own row, since relative actions grow along the chunk.
        """

        def per_action(statistic: Tensor) -> Tensor:
            return torch.atleast_2d(statistic)[:horizon].expand(horizon, -1)

        relative_groups = self._relative_groups()
        bounds = []
        for group in self.spans("action"):
            modality = "relative_action" if group in relative_groups else "action"
            low, high = self._bounds(modality, group)
            bounds.append((per_action(low), per_action(high)))
        return self._normalizer(bounds, clip=True)

    def action_transforms(self, libero_gripper: bool) -> list[nn.Module]:
        """Return the transforms that turn unnormalized actions into the robot's commands.

        With `libero_gripper`, the gripper's 1 (open) to 0 (closed) becomes LIBERO's −1 and +1.
        """
        action_spans = self.spans("action")
        state_spans = self.spans("state")
        transforms: list[nn.Module] = []
        for group, config in self._relative_groups().items():
            state_group = match_choice("state group", config.get("state_key") or group, state_spans)
            state_span = state_spans[state_group]
            action_type = str(config.get("type")).lower()  # "eef" means an end effector's pose
            action_format = str(config.get("format")).lower()
            if action_type == "non_eef":
                transforms.append(AddState(action_spans[group], state_span, state_span.stop))
            elif action_type == "eef" and action_format in ("xyz_rot6d", "xyz+rot6d"):
                transforms.append(ComposePose(action_spans[group].start, state_span.start))
            else:
                raise InputError(
                    f"The checkpoint's action {group} is relative in a way that vlatune cannot "
                    f"undo: type {action_type!r}, format {action_format!r}."
                )
        if libero_gripper:
            gripper_group = match_choice("action group", "gripper", action_spans)
            transforms.append(LiberoGripper(action_spans[gripper_group].start))
        return transforms

    def _normalizer(self, bounds: list[tuple[Tensor, Tensor]], clip: bool) -> Normalizer:
        """Join the groups' (low, high) bounds into one normalizer to [−1, 1]."""
        low = torch.cat([group_low for group_low, _ in bounds], dim=-1)
        high = torch.cat([group_high for _, group_high in bounds], dim=-1)
        mode = "q01 and q99" if self.percentiles else "min and max"
        return Normalizer.between(mode, low, high - low, clip)

    def _relative_groups(self) -> dict[str, Mapping[str, Any]]:
        """Return the config of each action group that is relative to the state."""
        action = self.modalities["action"]
        configs = zip(action["modality_keys"], action.get("action_configs") or (), strict=False)
        return {
            group: config
            for group, config in configs
            if self.relative and str(config.get("rep")).lower() == "relative"
        }

    def _bounds(self, modality: str, group: str) -> tuple[Tensor, Tensor]:
        """Return the raw values of a group that normalize to −1 and to 1."""
        use_percentiles = self.percentiles and modality != "relative_action"
        low_name = "q01" if use_percentiles else "min"
        high_name = "q99" if use_percentiles else "max"
        statistics = self.statistics.get(modality, {}).get(group, {})
        if low_name not in statistics or high_name not in statistics:
            raise InputError(
                f"The checkpoint lacks the statistics {low_name} and {high_name} of {modality} "
                f"{group}."
            )
        return checked_statistic(statistics[low_name]), checked_statistic(statistics[high_name])

"""Applies a card's `convert_gripper`, and describes the values that a VLA's actions can take.

A card is the TOML file in which a user describes a checkpoint. Its `convert_gripper` gives the
values that open and close the gripper in the training data, and those that the robot takes. A VLA
is a vision-language-action model, and A is the number of values in one action.
"""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.transforms.actions import ConvertGripper, LiberoGripper
from vlatune.models.vla.processor_config import ProcessorConfig
from vlatune.wire.groot import LIBERO_GROUPS

LIBERO_OPEN_AND_CLOSED = (-1, 1)


def without_gripper_conversion(card: ModelCard) -> ModelCard:
    """Return the card as a family reads it, since `with_card_gripper` serves every family."""
    return ModelCard.parse(card.model_dump(exclude={"convert_gripper"}, exclude_unset=True))


def read_gripper_conversion(
    card: ModelCard, checkpoint_grippers: Sequence[int], action_dim: int
) -> ConvertGripper | None:
    """Return the transform that the card's `convert_gripper` asks for, if it has that key."""
    conversion = card.convert_gripper
    if conversion is None:
        return None
    indices = card.gripper or checkpoint_grippers
    if not indices or max(indices) >= action_dim:
        raise InputError(
            f"The card's convert_gripper needs to know which of the {action_dim} action numbers "
            f"are grippers. State their indices, from 0, as in gripper = [{action_dim - 1}]."
        )
    model = (conversion.model.open, conversion.model.closed)
    robot = (conversion.robot.open, conversion.robot.closed)
    return ConvertGripper(indices, model, robot)


def with_card_gripper(config: ProcessorConfig, card: ModelCard) -> ProcessorConfig:
    """Return the config with the card's conversion, which replaces any that GR00T has built in."""
    conversion = read_gripper_conversion(card, config.gripper, config.action_normalizer.size)
    if conversion is None:
        return config
    transforms = [step for step in config.action_transforms if not isinstance(step, LiberoGripper)]
    transforms.append(conversion)
    groups = config.groups
    if groups:
        # NVIDIA's LIBERO client converts the gripper itself, so its protocol undoes the conversion.
        has_libero_values = conversion.robot == LIBERO_OPEN_AND_CLOSED
        is_libero = has_libero_values and groups.action == LIBERO_GROUPS.action
        groups = groups._replace(has_libero_gripper=is_libero)
    return dataclasses.replace(
        config, action_transforms=transforms, gripper=tuple(conversion.indices), groups=groups
    )


def action_statistics(config: ProcessorConfig) -> dict[str, tuple[float | None, ...]]:
    """Return `PolicySpec.action_statistics`, from the statistics that unnormalize the actions."""
    normalizer = config.action_normalizer
    if normalizer.offset.is_meta:  # a policy that only compiles kernels has no values to read
        return {}
    is_identity = not normalizer.offset.any() and bool((normalizer.unit == 1).all())
    is_range = bool(normalizer.shift.any())
    if is_identity and not is_range:
        return {}
    first, second = _robot_actions_at_ends(config, state_value=0.0)
    shifted_first, _ = _robot_actions_at_ends(config, state_value=0.5)
    is_known = first == shifted_first
    if is_range:  # a GR00T may still normalize some of its groups by their mean
        is_in_range = (normalizer.shift != 0) | (normalizer.unit == 0)
        is_known &= torch.atleast_2d(is_in_range)[0]
    return statistics_from_ends(first.where(is_known, torch.nan), second, is_range)


def statistics_from_ends(
    first: Tensor, second: Tensor, is_range: bool
) -> dict[str, tuple[float | None, ...]]:
    """Return `PolicySpec.action_statistics`, given the actions [A] that −1 and 1 are decoded to.

    If `is_range`, these are the ends of the data's range. Otherwise they lie one standard deviation
    from its mean. A NaN marks an action number whose statistics are unknown.
    """
    if is_range:
        statistics = {"low": torch.minimum(first, second), "high": torch.maximum(first, second)}
    else:
        statistics = {"mean": (first + second) / 2, "std": (first - second).abs() / 2}
    return {
        name: tuple(value if math.isfinite(value) else None for value in values.tolist())
        for name, values in statistics.items()
    }


def _robot_actions_at_ends(config: ProcessorConfig, state_value: float) -> tuple[Tensor, Tensor]:
    """Return the actions [A] that the model's −1 and 1 become, in a state of equal numbers."""
    normalizer = config.action_normalizer
    device = normalizer.offset.device
    ends = torch.tensor([-1.0, 1.0], device=device).view(2, 1, 1)
    chunk = normalizer.unnormalize(ends.expand(2, config.horizon, normalizer.size))
    state = torch.full((2, config.state_normalizer.size), state_value, device=device)
    for transform in config.action_transforms:
        if isinstance(transform, LiberoGripper):
            # Its threshold would hide statistics that are not from 0 to 1, as it assumes.
            chunk[..., transform.index] = 1 - 2 * chunk[..., transform.index]
        else:
            chunk = transform(chunk, state)
    return chunk[0, 0], chunk[1, 0]

"""Completes the card of an openpi checkpoint from the preset that the card or the path names.

A card is the user's TOML file about a model. A preset is vlatune's copy of one of openpi's training
configs. A key is "stated" if the user's card sets it.
"""

import logging
from typing import Any

from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.family import read_config
from vlatune.models.pi import presets
from vlatune.models.vla import aloha

# The [openpi] keys that have no default, because a wrong guess would give wrong actions silently.
REQUIRED_KEYS = ("horizon", "state_dim", "action_dim", "state_in_prompt", "delta_actions")
# If a card changes one of these, its robot is not the preset's.
ROBOT_KEYS = ("state_dim", "action_dim", "delta_actions")
# What openpi's converter writes into config.json. Only the horizon is not evident from the weights.
CONVERTER_KEYS = (
    "action_dim",
    "action_expert_variant",
    "action_horizon",
    "paligemma_variant",
    "precision",
)

log = logging.getLogger("vlatune")


def stated_keys(card: ModelCard) -> dict[str, Any]:
    """Return the keys that the card's [openpi] table sets."""
    return card.openpi.model_dump(exclude_none=True) if card.openpi else {}


def complete_card(folder: CheckpointFolder, card: ModelCard) -> ModelCard:
    """Return a card with [cameras] and every required [openpi] key, or raise an InputError.

    The card's own keys override its preset's. A card that states all of REQUIRED_KEYS and names no
    config takes nothing from the path.
    """
    card.require_only_keys("an openpi checkpoint", "cameras", "tokenizer", "openpi")
    stated = stated_keys(card)
    missing_keys = [key for key in REQUIRED_KEYS if key not in stated]
    config = None
    if "config" in stated:
        config = presets.match_config(stated["config"])
    elif missing_keys:
        config = presets.config_in_path(folder.path)

    if config is None:
        _require_self_contained(card, missing_keys)
        return card
    return _with_preset(card, config)


def check_converter_config(folder: CheckpointFolder, horizon: int, is_stated: bool) -> None:
    """Refuse a preset's horizon that a converted checkpoint's config.json contradicts."""
    config = read_config(folder)
    saved_horizon = config.get("action_horizon", horizon)
    if saved_horizon != horizon and not is_stated:
        raise InputError(
            f"config.json has an action_horizon of {saved_horizon}, and openpi's config has "
            f"{horizon}, so the checkpoint was made with another. In a card's [openpi] table, set "
            "`horizon` and any other key that differs."
        )
    unknown_keys = sorted(set(config) - set(CONVERTER_KEYS))
    if unknown_keys:
        log.warning(
            "%s: config.json has keys that openpi does not write or read, and that vlatune does "
            "not apply: %s. If they change the model, its actions will be wrong.",
            folder.name,
            ", ".join(unknown_keys),
        )


def _with_preset(card: ModelCard, config: str) -> ModelCard:
    """Return the card with the preset's value for each key that it leaves out."""
    preset = presets.PRESETS[config]
    robot = preset.robot
    preset_table = {
        "horizon": preset.horizon,
        "state_dim": robot.state_dim,
        "action_dim": robot.action_dim,
        "state_in_prompt": preset.state_in_prompt,
        "delta_actions": preset.delta_actions,
        "adapt_to_pi": preset.adapt_to_pi,
        "assets": preset.assets,
        "max_tokens": preset.max_tokens,
    }
    table = preset_table | stated_keys(card) | {"config": config}
    keys: dict[str, Any] = {"cameras": robot.cameras, "prompt": preset.prompt}
    if all(table[key] == preset_table[key] for key in ROBOT_KEYS):
        keys |= {**robot.card_keys, "reset_pose": preset.reset_pose}
    elif robot.action_dim != aloha.SIZE and "adapt_to_pi" not in stated_keys(card):
        _require_no_aloha(table)
    return ModelCard.parse(keys | card.model_dump(exclude_unset=True) | {"openpi": table})


def _require_self_contained(card: ModelCard, missing_keys: list[str]) -> None:
    """Refuse a card that has no preset and does not state all that one would."""
    if not card.openpi:
        raise InputError(
            "This is an openpi checkpoint, whose transforms live in openpi's Python config, and "
            "its path names no config that vlatune knows. Write a card with `checkpoint` and an "
            '[openpi] table, such as config = "pi05_libero", and add any keys in which your own '
            f"config differs: see docs/openpi.md. The configs are: {', '.join(presets.PRESETS)}."
        )
    if missing_keys or not card.cameras:
        lacking = f"{', '.join(missing_keys)} in [openpi]" if missing_keys else "a [cameras] table"
        raise InputError(
            f"The card lacks {lacking}. Add that, or name one of openpi's configs with `config` in "
            "[openpi]: see docs/openpi.md."
        )
    if card.openpi.adapt_to_pi is None:
        _require_no_aloha(stated_keys(card))


def _require_no_aloha(table: dict[str, Any]) -> None:
    """Refuse an [openpi] table that has ALOHA's sizes. It is known to lack `adapt_to_pi`."""
    if table["state_dim"] == table["action_dim"] == aloha.SIZE:
        raise InputError(
            "The checkpoint has ALOHA's 14 actions, and its files do not say whether openpi "
            "reversed four joints and rescaled the grippers. Set adapt_to_pi in the card's "
            "[openpi] table. Find your config in openpi's src/openpi/training/config.py: it is "
            "true if that uses LeRobotAlohaDataConfig or AlohaInputs without adapt_to_pi=False, "
            "and otherwise false. Runs and profiles that were made without the key match false."
        )

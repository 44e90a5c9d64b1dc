"""Recognize and load any checkpoint that lerobot saved.

A card is the user's TOML file about a model.
"""

from collections.abc import Mapping
from typing import Any

import torch
from packaging.version import Version

from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.family import ModelFamily, default_device, read_config
from vlatune.models.lerobot_policy.backend import (
    DeterministicLerobotBackend,
    LerobotBackend,
    SeededLerobotBackend,
)
from vlatune.models.lerobot_policy.building import build
from vlatune.models.lerobot_policy.flow import LerobotFlowBackend
from vlatune.models.lerobot_policy.inputs import InputLayout, match_cameras
from vlatune.models.lerobot_policy.traits import LEROBOT_VERSION, REFUSED_TYPES, TRAITS, Traits
from vlatune.models.vla.lerobot import PREPROCESSOR_FILE
from vlatune.models.vla.vintage import read_vintage
from vlatune.plugins import installed_version, missing_extra_error

# This release changed how the pi models pad their frames, and moved to a transformers that no
# longer shifts the patch positions of an fp32 SmolVLA.
CHANGED_PREPROCESSING_RELEASE = "0.5.0"
PI_TYPES = ("pi0", "pi05", "pi0_fast")


class LerobotPolicyFamily(ModelFamily):
    """Any chunking policy of lerobot's, run by lerobot's own classes."""

    name = "lerobot's other policies"

    def recognizes(self, folder: CheckpointFolder) -> bool:
        """Return whether config.json is a lerobot policy's, of whatever type."""
        config = read_config(folder)
        return isinstance(config.get("type"), str) and "input_features" in config

    def load(
        self,
        folder: CheckpointFolder,
        card: ModelCard,
        device: torch.device | None,
        dtype: torch.dtype | None,
    ) -> LerobotBackend:
        """Load the policy, with the backend that gives it the most knobs."""
        config = read_config(folder)
        _require_runnable(folder, config)
        _require_current_preprocessing(folder, config, card)
        _require_lerobot(config["type"])
        traits = _traits_for(config)
        card_keys = ["cameras", "tokenizer", "lerobot_version", "convert_gripper"]
        if traits.backbones or config["type"] == "eo1":  # EO-1 reads only its base's tokenizer
            card_keys.append("base")
        card.require_only_keys(f"lerobot's {config['type']} policy", *card_keys)

        device = device or default_device()
        cameras = match_cameras(folder, card.cameras)
        parts = build(folder, card, traits, device, dtype)
        layout = InputLayout(parts.policy.config, parts.preprocessor, traits, cameras, device)
        backend_class: type[LerobotBackend] = SeededLerobotBackend
        if traits.flow_method:
            backend_class = LerobotFlowBackend
        elif traits.is_deterministic:
            backend_class = DeterministicLerobotBackend
        policy = backend_class(parts, traits, layout, device)
        policy.apply_card_gripper(card)
        return policy


def _traits_for(config: Mapping[str, Any]) -> Traits:
    """Return the traits of the policy that config.json describes."""
    traits = TRAITS.get(config["type"], Traits())
    if config.get("prediction_mode") == "fast":  # Wall-X then decodes tokens, and has no flow
        return traits._replace(flow_method=None)
    return traits


def _require_runnable(folder: CheckpointFolder, config: Mapping[str, Any]) -> None:
    """Refuse, before lerobot is imported, a policy whose actions vlatune cannot reproduce."""
    if config["type"] in REFUSED_TYPES:
        raise InputError(
            f"lerobot's {config['type']} policy {REFUSED_TYPES[config['type']]}, so vlatune cannot "
            "reproduce its actions. Evaluate it with lerobot-eval."
        )
    if config.get("temporal_ensemble_coeff") is not None:
        raise InputError(
            "config.json sets temporal_ensemble_coeff, so each action averages all the earlier "
            "chunks, which vlatune does not reproduce. The weights do not depend on it: set it to "
            "null, and try --join blend."
        )
    if not folder.has(PREPROCESSOR_FILE):
        raise InputError(
            f"The checkpoint has no {PREPROCESSOR_FILE}. Before version 0.4, lerobot kept the "
            "statistics in the weights: convert such a checkpoint with "
            "`python -m lerobot.processor.migrate_policy_normalization`."
        )


def _require_current_preprocessing(
    folder: CheckpointFolder, config: Mapping[str, Any], card: ModelCard
) -> None:
    """Refuse a checkpoint whose training saw images otherwise than today's lerobot gives them."""
    is_fp32_smolvla = config["type"] == "smolvla" and not config.get("load_vlm_weights")
    if config["type"] not in PI_TYPES and not is_fp32_smolvla:
        return
    release = CHANGED_PREPROCESSING_RELEASE
    is_old = read_vintage(folder, config).is_before(release)
    if card.lerobot_version:
        is_old = Version(card.lerobot_version) < Version(release)
    if is_old:
        raise InputError(
            f"A lerobot before {release} trained this checkpoint, and lerobot {LEROBOT_VERSION} "
            "treats its images differently. Serve it from the lerobot that trained it."
        )
    if is_old is None:
        raise InputError(
            f"lerobot {release} changed how this policy treats its images, and the files do not "
            "show which release trained it. State that as `lerobot_version` in a card."
        )


def _require_lerobot(policy_type: str) -> None:
    """Require the one release of lerobot whose private names vlatune has been checked against."""
    version = installed_version("lerobot")
    if version != LEROBOT_VERSION:
        raise missing_extra_error(
            f"This {policy_type} checkpoint runs on lerobot's own classes, so it needs lerobot "
            f"{LEROBOT_VERSION} (found: {version}) and Python 3.12",
            "lerobot",
        )

"""Read the processing of a pi0 or pi0.5 checkpoint that openpi saved, with JAX or with PyTorch.

Such a checkpoint holds only weights and statistics. The rest comes from a card, or from the preset
of the openpi config that trained it.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from vlatune.errors import InputError, match_choice
from vlatune.models.checkpoints import orbax
from vlatune.models.checkpoints.cards import ModelCard, OpenpiConfig
from vlatune.models.checkpoints.folder import SENTENCEPIECE_FILE, CheckpointFolder
from vlatune.models.checkpoints.weights import Weights
from vlatune.models.pi import aloha, jax_weights, presets
from vlatune.models.pi.network import is_pi05
from vlatune.models.pi.openpi_card import check_converter_config, complete_card, stated_keys
from vlatune.models.pi.pillow_letterbox import PillowLetterbox
from vlatune.models.pi.processor import PiProcessorConfig
from vlatune.models.transforms.actions import AddState
from vlatune.models.transforms.images import Letterbox
from vlatune.models.transforms.normalization import Normalizer, checked_statistic
from vlatune.models.transforms.text import PiPrompt
from vlatune.models.vla.processor_config import Default, name_cameras

CAMERA_SLOTS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb")
TOKENIZER = f"gs://big_vision/{SENTENCEPIECE_FILE}"
GATED_TOKENIZER = "google/paligemma-3b-pt-224"  # the same tokenizer, on the Hugging Face hub
# These statistics come with openpi's base models, and were not computed from a user's data.
BASE_MODEL_ASSETS = ("trossen", "droid")
EPS = 1e-6  # openpi adds this to every range and standard deviation
IMAGE_SIZE = 224
DEFAULT_S = 5
DEFAULT_N = 10
PI0_MAX_TOKENS = 48
PI05_MAX_TOKENS = 200


def read(
    folder: CheckpointFolder, user_card: ModelCard, open_weights: Callable[[], Weights]
) -> PiProcessorConfig:
    """Read the card, its preset and the statistics. The weights tell pi0.5 from pi0."""
    is_jax = jax_weights.is_jax(folder)
    if is_jax:
        jax_weights.require_flow_model(folder)
        orbax.require_tensorstore()
    card = complete_card(folder, user_card)
    openpi = card.openpi
    assert openpi and openpi.horizon and openpi.state_dim and openpi.action_dim
    if openpi.lora_scales and not is_jax:
        raise InputError("The card's lora_scales does not apply to PyTorch weights. Remove it.")

    pi05 = jax_weights.is_pi05(folder) if is_jax else is_pi05(open_weights())
    family = "pi0.5" if pi05 else "pi0"
    if openpi.config and presets.PRESETS[openpi.config].is_pi05 != pi05:
        raise InputError(
            f"The weights are {family}, and openpi's config {openpi.config} is not. Name the right "
            "one with `config` in a card's [openpi] table."
        )

    stated = stated_keys(user_card)
    check_converter_config(folder, openpi.horizon, is_stated="horizon" in stated)
    asset_id = _choose_assets(folder, openpi, is_stated="assets" in stated)
    statistics = folder.json(f"assets/{asset_id}/norm_stats.json")["norm_stats"]
    if asset_id not in BASE_MODEL_ASSETS and not presets.is_released(folder.path):
        _check_own_statistics(statistics, openpi, stated)
    use_quantiles = pi05 if openpi.quantiles is None else openpi.quantiles
    state_normalizer = _normalizer(statistics, "state", openpi.state_dim, use_quantiles)
    if openpi.adapt_to_pi:
        old_gripper = bool(openpi.old_aloha_gripper)
        state_normalizer = aloha.AlohaStateNormalizer.wrapping(state_normalizer, old_gripper)
    corrections = {}
    if openpi.adapt_to_pi and not is_jax:  # version 0.1.0 ran only PyTorch weights
        corrections["adapt_to_pi"] = (
            "it now applies openpi's adapt_to_pi, without which four joints had the wrong sign"
        )

    return PiProcessorConfig(
        family=family,
        layout=_layout(is_jax, openpi.lora_scales),
        defaults=_defaults(openpi.config, openpi.horizon, is_horizon_stated="horizon" in stated),
        cameras=name_cameras(CAMERA_SLOTS, card.cameras),
        # PyTorch checkpoints keep the resize that their stored runs were measured with.
        resize=PillowLetterbox(IMAGE_SIZE) if is_jax else Letterbox(IMAGE_SIZE, antialias=True),
        image_size=IMAGE_SIZE,
        action_transforms=_action_transforms(openpi, openpi.state_dim, openpi.action_dim),
        state_normalizer=state_normalizer,
        action_normalizer=_normalizer(statistics, "actions", openpi.action_dim, use_quantiles),
        gripper=(),
        tokenizer_folder=_find_tokenizer(folder, card, is_jax),
        prompt=PiPrompt(
            max_tokens=openpi.max_tokens or (PI05_MAX_TOKENS if pi05 else PI0_MAX_TOKENS),
            state_numbers=openpi.state_dim if openpi.state_in_prompt else 0,
            tidy=True,
            newline=True,
        ),
        corrections=corrections,
    )


def _layout(is_jax: bool, lora_scales: tuple[float, float] | None) -> str:
    """Describe who saved the weights. The checkpoint hash covers this text, and so the scales."""
    if not is_jax:
        return "openpi PyTorch"
    if lora_scales in (None, (1.0, 1.0)):
        return "openpi JAX"
    return f"openpi JAX, LoRA scales {lora_scales}"


def _defaults(config: str | None, horizon: int, is_horizon_stated: bool) -> dict[str, Default]:
    """Return H, s and N, each with its origin."""
    s = Default(min(DEFAULT_S, horizon), "openpi's LIBERO client")
    if config:
        robot = presets.PRESETS[config].robot
        s = Default(min(robot.s, horizon), f"openpi's {robot.client} client")
    return {
        "H": Default(horizon, "the card" if is_horizon_stated else f"openpi's config {config}"),
        "s": s,
        "N": Default(DEFAULT_N, "openpi's default"),
    }


def _action_transforms(openpi: OpenpiConfig, state_dim: int, action_dim: int) -> list[nn.Module]:
    """Return what turns unnormalized actions into the robot's: the state, and ALOHA's units."""
    delta_indices = sorted(set(openpi.delta_actions or ()))
    if any(index >= action_dim for index in delta_indices):
        raise InputError(f"The card's delta_actions must be indices below {action_dim}.")
    add_state = AddState(delta_indices, delta_indices, state_dim) if delta_indices else None
    if not openpi.adapt_to_pi:
        if openpi.old_aloha_gripper:
            raise InputError("The card's old_aloha_gripper needs adapt_to_pi = true. Remove it.")
        return [] if add_state is None else [add_state]
    if not state_dim == action_dim == aloha.SIZE:
        raise InputError(
            f"adapt_to_pi is for ALOHA, whose state_dim and action_dim are {aloha.SIZE}. Set it to "
            "false in the card's [openpi] table."
        )
    return [aloha.AlohaActions(add_state, bool(openpi.old_aloha_gripper))]


def _find_tokenizer(folder: CheckpointFolder, card: ModelCard, is_jax: bool) -> CheckpointFolder:
    """Return the card's tokenizer, or else one beside the weights, or else openpi's own."""
    from huggingface_hub import try_to_load_from_cache

    if card.tokenizer:
        return CheckpointFolder(card.tokenizer)
    if folder.has(SENTENCEPIECE_FILE):
        return folder
    # Earlier releases ran PyTorch checkpoints with the hub's copy. A machine that has it may be
    # unable to download another.
    if not is_jax and isinstance(try_to_load_from_cache(GATED_TOKENIZER, "tokenizer.json"), str):
        return CheckpointFolder(GATED_TOKENIZER)
    return CheckpointFolder(TOKENIZER)


def _choose_assets(folder: CheckpointFolder, openpi: OpenpiConfig, is_stated: bool) -> str:
    """Return the ID of the assets/ID/norm_stats.json to use."""
    assets = folder.path / "assets"
    ids = sorted(str(path.parent.relative_to(assets)) for path in assets.rglob("norm_stats.json"))
    if not ids:
        raise InputError(
            "The checkpoint has no assets/ID/norm_stats.json. Copy its assets folder there."
        )
    if openpi.assets is None:
        if len(ids) > 1:
            raise InputError(
                f"Set `assets` in the card's [openpi] table to one of: {', '.join(ids)}."
            )
        return ids[0]
    if not is_stated and openpi.assets not in ids:
        raise InputError(
            f"openpi's config {openpi.config} uses the statistics {openpi.assets}, and the "
            f"checkpoint has only {', '.join(ids)}. If you trained on other data, write a card "
            "whose [openpi] table has `config`, `assets`, and any other key that you changed: see "
            "docs/openpi.md. Otherwise copy the missing folder into assets/."
        )
    return match_choice("assets", openpi.assets, ids)


def _check_own_statistics(
    statistics: Mapping[str, Any], openpi: OpenpiConfig, stated: Mapping[str, Any]
) -> None:
    """Refuse a fine-tune whose statistics show that a value which the card omits may be wrong."""
    for key, size_key in (("state", "state_dim"), ("actions", "action_dim")):
        size = getattr(openpi, size_key)
        extra_deviations = ((statistics.get(key) or {}).get("std") or ())[size:]
        if size_key not in stated and any(extra_deviations):
            raise InputError(
                f"norm_stats.json has more than the {size} numbers of {key} that openpi's config "
                f"{openpi.config} has, so the checkpoint is for another robot. In a card's "
                f"[openpi] table, set {size_key} and any other key that differs."
            )
        # openpi stopped padding its statistics two months after it changed the gripper's scale.
        if extra_deviations and openpi.adapt_to_pi and openpi.old_aloha_gripper is None:
            raise InputError(
                "The statistics are padded, as openpi wrote them until September 2025, and it "
                "changed the scale of ALOHA's gripper that July. Set old_aloha_gripper in a card's "
                "[openpi] table: false if 0.5476 appears in the "
                "src/openpi/policies/aloha_policy.py that trained the checkpoint, otherwise true."
            )


def _normalizer(
    statistics: Mapping[str, Any], key: str, size: int, use_quantiles: bool
) -> Normalizer:
    """Return the normalizer of `key`, which is "state" or "actions"."""
    names = ("q01", "q99") if use_quantiles else ("mean", "std")
    by_name = statistics.get(key) or {}
    if any(len(by_name.get(name) or ()) < size for name in names):
        raise InputError(
            f"norm_stats.json lacks {' and '.join(names)} for {size} numbers of {key}."
        )
    # Older files are padded beyond the robot's size.
    values = {name: checked_statistic(by_name[name][:size]) for name in names}
    if use_quantiles:
        return Normalizer.between("q01 and q99", values["q01"], values["q99"] - values["q01"] + EPS)
    return Normalizer.standard(values["mean"], values["std"] + EPS)

"""Read the processing of a pi0 or pi0.5 checkpoint that openpi saved, with JAX or with PyTorch.

Such a checkpoint holds only weights and statistics. The rest comes from a card, which is the
user's TOML file about a model, or from a preset, which is vlatune's copy of the openpi training
config of that name. A camera slot is one of the model's three image inputs.
"""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from vlatune.errors import InputError, match_choice
from vlatune.models.checkpoints import orbax
from vlatune.models.checkpoints.cards import ModelCard, OpenpiConfig
from vlatune.models.checkpoints.folder import SENTENCEPIECE_FILE, CheckpointFolder
from vlatune.models.checkpoints.weights import Weights
from vlatune.models.pi import jax_weights, presets
from vlatune.models.pi.network import is_pi05
from vlatune.models.pi.openpi_card import check_converter_config, complete_card, stated_keys
from vlatune.models.pi.pillow_letterbox import PillowLetterbox
from vlatune.models.pi.processor import PiProcessorConfig
from vlatune.models.transforms.actions import AddState
from vlatune.models.transforms.images import Letterbox
from vlatune.models.transforms.normalization import Normalizer, checked_statistic
from vlatune.models.transforms.text import PiPrompt
from vlatune.models.vla import aloha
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
# A state number shows whether it was subtracted from the actions only if its mean is far from zero.
MIN_TELLING_MEAN = 0.5  # in radians or meters
MEAN_TOLERANCE = 0.25  # as a fraction of that mean

log = logging.getLogger("vlatune")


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
    _require_lists_of_numbers(statistics)
    is_fine_tune = not presets.is_released(folder.path)
    if is_fine_tune and asset_id not in BASE_MODEL_ASSETS:
        _check_own_statistics(statistics, openpi, stated)
        if "delta_actions" not in stated:
            _check_offsets(statistics, card)
    if is_fine_tune and openpi.config and "config" not in stated:
        _warn_of_config_from_path(folder, openpi)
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
    """Return H (a chunk's length), s (its actions to run) and N (solver steps), with origins."""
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
    # Each of these action numbers is an offset from the state's number of the same index.
    offset_dims = sorted(set(openpi.delta_actions or ()))
    if any(index >= action_dim for index in offset_dims):
        raise InputError(f"The card's delta_actions must be indices below {action_dim}.")
    add_state = AddState(offset_dims, offset_dims, state_dim) if offset_dims else None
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


def _require_lists_of_numbers(statistics: Mapping[str, Any]) -> None:
    """Refuse a norm_stats.json whose state or actions are not a table of lists of numbers."""
    for key in ("state", "actions"):
        by_name = statistics.get(key) or {}
        if not isinstance(by_name, dict) or not all(map(_is_numbers_or_none, by_name.values())):
            raise InputError(f"norm_stats.json has malformed statistics of {key}. Restore it.")


def _is_numbers_or_none(values: Any) -> bool:
    if isinstance(values, list):
        return all(isinstance(value, int | float) for value in values)
    return values is None


def _statistic(statistics: Mapping[str, Any], key: str, name: str) -> list[float]:
    """Return a statistic, such as the "mean", of "state" or "actions". A missing one is empty."""
    return (statistics.get(key) or {}).get(name) or []


def _warn_of_config_from_path(folder: CheckpointFolder, openpi: OpenpiConfig) -> None:
    """Say what is assumed of a fine-tune, since openpi keeps a config's name when it is edited."""
    log.warning(
        "%s: going by its path, this was trained with openpi's config %s, so vlatune assumes "
        "horizon = %s, delta_actions = %s and state_in_prompt = %s. If you changed that config or "
        "overrode it, the actions will be wrong: state the changes in a card's [openpi] table. "
        "Setting `config` there ends this warning. See docs/openpi.md.",
        folder.name,
        openpi.config,
        openpi.horizon,
        list(openpi.delta_actions or ()),
        str(openpi.state_in_prompt).lower(),
    )


def _check_offsets(statistics: Mapping[str, Any], card: ModelCard) -> None:
    """Refuse a preset's `delta_actions` that the means of the actions contradict.

    openpi computes its statistics after it subtracts the state. Before that, target positions have
    about the state's mean, and velocities or displacements have a mean near zero.
    """
    assert card.openpi
    spec_fields = card.spec_fields()
    action_kind = spec_fields.get("action_kind")
    if action_kind is None:
        return
    state_means = _statistic(statistics, "state", "mean")
    action_means = _statistic(statistics, "actions", "mean")[: card.openpi.action_dim]
    for index, (state_mean, action_mean) in enumerate(zip(state_means, action_means, strict=False)):
        if abs(state_mean) < MIN_TELLING_MEAN or index in spec_fields.get("gripper", ()):
            continue
        is_offset = index in (card.openpi.delta_actions or ())
        raw_mean = state_mean if action_kind == "position" else 0.0
        mean_if_wrong = raw_mean if is_offset else raw_mean - state_mean
        if abs(action_mean - mean_if_wrong) < MEAN_TOLERANCE * abs(state_mean):
            raise InputError(
                f"openpi's config {card.openpi.config} {'makes' if is_offset else 'does not make'} "
                f"action {index} an offset from the state, and norm_stats.json suggests the "
                f"opposite: its mean is {action_mean:.2f}, and the state's is {state_mean:.2f}. In "
                "a card's [openpi] table, set delta_actions to the indices in your config's "
                "DeltaActions mask, or to [] if it has none."
            )


def _check_own_statistics(
    statistics: Mapping[str, Any], openpi: OpenpiConfig, stated: Mapping[str, Any]
) -> None:
    """Refuse a fine-tune whose statistics show that a value which the card omits may be wrong."""
    for key, size_key in (("state", "state_dim"), ("actions", "action_dim")):
        size = getattr(openpi, size_key)
        deviations = _statistic(statistics, key, "std")
        extra_deviations = deviations[size:]
        # Padding has a mean and a standard deviation of exactly zero.
        last_values = deviations[size - 1 :] + _statistic(statistics, key, "mean")[size - 1 :]
        ends_in_padding = bool(extra_deviations) and not any(last_values)
        if size_key not in stated and (any(extra_deviations) or ends_in_padding):
            raise InputError(
                f"norm_stats.json has {'fewer' if ends_in_padding else 'more'} than the {size} "
                f"numbers of {key} that openpi's config {openpi.config} has, so the checkpoint "
                f"is for another robot. In a card's [openpi] table, set {size_key} and any other "
                "key that differs."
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

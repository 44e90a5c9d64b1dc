"""Read a GR00T N1.6 checkpoint: config.json, processor_config.json and statistics.json.

A card is the user's TOML file of what a checkpoint's own files do not say. An embodiment is GR00T's
word for one kind of robot: it has a tag, and an id among the weights. A group is a named part of
the state or the action, such as an arm, and a modality is the video, the state or the action.
A chunk has H actions, of which s are executed before the next chunk, and takes N solver steps.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vlatune.errors import InputError, match_choice
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.groot.checkpoint import processor_subfolder, read_frame_lags
from vlatune.models.groot.choices import (
    RELEASED_DIT,
    choose_embodiment,
    default_s,
    name_all_cameras,
    require_values,
)
from vlatune.models.groot.images import read_native_images
from vlatune.models.groot.statistics import GroupStatistics
from vlatune.models.groot_eagle.config import (
    UNREAD_HEAD_KEYS,
    open_tokenizer,
    read_count,
    read_heads,
    require_known_keys,
    warn_of_unknown_keys,
)
from vlatune.models.groot_eagle.encodings import (
    SIN_COS,
    JoinedNormalizer,
    StateFeature,
    read_statistics,
    unchanged_where_constant,
)
from vlatune.models.groot_eagle.network import EagleShape
from vlatune.models.groot_eagle.processor import EagleProcessorConfig
from vlatune.models.transforms.normalization import Normalizer
from vlatune.models.vla.processor_config import Default

FAMILY = "GR00T N1.6"
BACKBONE = "nvidia/Eagle-Block2A-2B-v2"
PROCESSOR_FILE = "processor_config.json"
IDS_FILE = "embodiment_id.json"
LIBERO_TAG = "libero_panda"
# A fine-tune keeps the statistics of these robots, which the base model was trained on.
BASE_MODEL_IDS = {"robocasa_panda_omron": 13, "gr1": 20, "behavior_r1_pro": 24}
DROID_TAG = "oxe_droid"
DEFAULT_EMBODIMENT_IDS = {
    **BASE_MODEL_IDS,
    "unitree_g1": 8,
    LIBERO_TAG: 2,
    "oxe_google": 0,
    "oxe_widowx": 1,
    DROID_TAG: 16,
    "new_embodiment": 10,
}
IMAGE_DEFAULTS = {"shortest_image_edge": 512, "crop_fraction": 0.95}

# The keys of processor_config.json that are read, or that concern only training or padding.
PROCESSOR_KEYS = (
    "apply_sincos_state_encoding",
    "clip_outliers",
    "color_jitter_params",
    "crop_fraction",
    "extra_augmentation_config",
    "formalize_language",
    "image_crop_size",
    "image_target_size",
    "max_action_dim",
    "max_action_horizon",
    "max_state_dim",
    "modality_configs",
    "random_rotation_angle",
    "shortest_image_edge",
    "use_albumentations",
    "use_percentiles",
    "use_relative_action",
)
MODALITY_KEYS = (
    "action_configs",
    "delta_indices",
    "mean_std_embedding_keys",
    "modality_keys",
    "sin_cos_embedding_keys",
)
ACTION_CONFIG_KEYS = ("rep", "type", "format", "state_key")
REPRESENTATIONS = ("absolute", "delta", "relative")
# The keys of config.json. It repeats the processor's settings, but the processor's file decides.
CONFIG_KEYS = (
    *UNREAD_HEAD_KEYS,
    *PROCESSOR_KEYS,
    "action_horizon",
    "add_pos_embed",
    "attend_text_every_n_blocks",
    "attn_dropout",
    "backbone_model_type",
    "backbone_trainable_params_fp32",
    "collator_overwrite_image_inputs",
    "diffusion_model_cfg",
    "eagle_collator",
    "load_bf16",
    "model_name",
    "model_revision",
    "num_inference_timesteps",
    "num_timestep_buckets",
    "reproject_vision",
    "select_layer",
    "state_additive_noise_scale",
    "state_dropout_prob",
    "tune_llm",
    "tune_top_llm_layers",
    "tune_visual",
    "tune_vlln",
    "use_albumentations_transforms",
    "use_alternate_vl_dit",
    "use_flash_attention",
    "use_vlln",
)


def read_n16(folder: CheckpointFolder, card: ModelCard) -> EagleProcessorConfig:
    """Read an N1.6 checkpoint, as NVIDIA's code saves it."""
    card.require_only_keys("GR00T N1.6", "cameras", "tokenizer", "embodiment", "letterbox")
    config = folder.json("config.json")
    subfolder = processor_subfolder(folder)
    settings = folder.json(subfolder + PROCESSOR_FILE)["processor_kwargs"]
    require_known_keys(
        PROCESSOR_FILE, settings, PROCESSOR_KEYS, model_name=BACKBONE, model_type="eagle"
    )
    statistics = folder.json(f"{subfolder}statistics.json")
    saved_ids = folder.json(subfolder + IDS_FILE) if folder.has(subfolder + IDS_FILE) else {}

    tags = [tag for tag in settings["modality_configs"] if statistics.get(tag)]
    is_libero_fine_tune = set(tags) - set(BASE_MODEL_IDS) == {LIBERO_TAG}
    tag = choose_embodiment(tags, card, LIBERO_TAG if is_libero_fine_tune else None)
    is_libero = tag == LIBERO_TAG
    modalities = settings["modality_configs"][tag]
    _require_supported_modalities(modalities)
    embodiment_ids = {**DEFAULT_EMBODIMENT_IDS, **saved_ids}
    shape = _read_shape(config, embodiment_ids[match_choice("embodiment", tag, embodiment_ids)])
    H = min(shape.horizon, len(modalities["action"]["delta_indices"]))
    N = read_count(config, "num_inference_timesteps", 4)

    groups = GroupStatistics(
        modalities,
        statistics[tag],
        percentiles=bool(settings.get("use_percentiles")),
        relative=bool(settings.get("use_relative_action")),
    )
    state_normalizer, state_features = _read_state_encoding(groups, settings)
    letterbox = _choose_letterbox(settings, card, saved_ids)
    # Once the letterbox is settled, N1.6 prepares its frames as N1.7 does.
    images = read_native_images({**IMAGE_DEFAULTS, **settings}, config, bool(letterbox))
    return EagleProcessorConfig(
        family=FAMILY,
        layout=f"NVIDIA, embodiment {tag}",
        defaults={
            "H": Default(H, f"the action's delta_indices in {PROCESSOR_FILE}"),
            "s": default_s(H, is_libero),
            "N": Default(N, "num_inference_timesteps in config.json"),
        },
        cameras=name_all_cameras(modalities["video"]["modality_keys"], card),
        resize=images.resize,
        state_normalizer=state_normalizer,
        action_normalizer=_read_action_normalizer(groups, H),
        action_transforms=groups.action_transforms(is_libero),
        gripper=groups.gripper(),
        groups=groups.modality_groups(is_libero),
        tokenizer_folder=open_tokenizer(folder, card),
        shape=shape,
        state_features=state_features,
        frame_lags=read_frame_lags(modalities),
        is_letterbox_unknown=letterbox is None,
        formalize_prompt=settings.get("formalize_language", True),
    )


def _read_shape(config: Mapping[str, Any], embodiment: int) -> EagleShape:
    """Read the architecture from config.json, which leaves out the keys that have defaults."""
    require_values("config.json", config, model_name=BACKBONE, use_alternate_vl_dit=True)
    warn_of_unknown_keys("config.json", config, CONFIG_KEYS)
    dit = config.get("diffusion_model_cfg", RELEASED_DIT)
    return EagleShape(
        language_layers=read_count(config, "select_layer", 16),
        embodiment=embodiment,
        horizon=read_count(config, "action_horizon", 16),
        dit_heads=read_heads("config.json's diffusion_model_cfg", dit, is_dit=True),
        dit_norm_eps=dit.get("norm_eps", 1e-5),
        vl_attention_heads=None,
        text_every=read_count(config, "attend_text_every_n_blocks", 2),
        time_buckets=read_count(config, "num_timestep_buckets", 1000),
        has_norm=config.get("use_vlln", True),
        has_positions=config.get("add_pos_embed", True),
    )


def _require_supported_modalities(modalities: Mapping[str, Any]) -> None:
    """Refuse the encodings that forks of NVIDIA's code add."""
    for name in ("video", "state", "action"):
        where = f"The {name} modality in {PROCESSOR_FILE}"
        settings_in_use = {key: value for key, value in modalities[name].items() if value}
        require_known_keys(where, settings_in_use, MODALITY_KEYS)
    for action_config in modalities["action"].get("action_configs") or ():
        settings_in_use = {key: value for key, value in action_config.items() if value}
        require_known_keys(
            f"An action config in {PROCESSOR_FILE}", settings_in_use, ACTION_CONFIG_KEYS
        )
        match_choice("action representation", str(action_config["rep"]), REPRESENTATIONS)


def _read_state_encoding(
    groups: GroupStatistics, settings: Mapping[str, Any]
) -> tuple[Normalizer, list[StateFeature]]:
    """Return the state's normalizer, and the groups that are then turned into sines and cosines."""
    modality = groups.modalities["state"]
    sin_cos_groups: list[str] = []
    if settings.get("apply_sincos_state_encoding"):
        sin_cos_groups = modality.get("sin_cos_embedding_keys") or []
    normalizers = []
    features = []
    for group, span in groups.spans("state").items():
        statistics = groups.statistics["state"][group]
        if group in sin_cos_groups:
            normalizers.append(Normalizer.identity(len(span)))
            features.append(StateFeature(SIN_COS, span.start, span.stop))
        elif group in (modality.get("mean_std_embedding_keys") or ()):
            normalizers.append(_by_mean_and_std(statistics))
        else:
            mode, low, high = _read_range(statistics, groups.percentiles)
            # NVIDIA takes a dimension for constant if NumPy's `isclose` holds for its bounds.
            width = (high - low).where(~torch.isclose(high, low), 0)
            clip = settings.get("clip_outliers", True)
            normalizers.append(Normalizer.between(mode, low, width, clip))
    return JoinedNormalizer.of(normalizers), features


def _read_action_normalizer(groups: GroupStatistics, H: int) -> Normalizer:
    """Return the actions' normalizer. A relative group has statistics for each of its actions."""
    modality = groups.modalities["action"]
    action_configs = modality.get("action_configs") or ()
    relative_groups = [
        group
        for group, action_config in zip(modality["modality_keys"], action_configs, strict=False)
        if groups.relative and str(action_config["rep"]).lower() == "relative"
    ]
    normalizers = []
    for group in groups.spans("action"):
        is_relative = group in relative_groups
        statistics = groups.statistics["relative_action" if is_relative else "action"][group]
        if group in (modality.get("mean_std_embedding_keys") or ()):
            normalizers.append(_by_mean_and_std(statistics))
        else:
            mode, low, high = _read_range(statistics, groups.percentiles and not is_relative)
            normalizers.append(Normalizer.between(mode, low, high - low, clip=True))
    return JoinedNormalizer.of(normalizers, H)


def _by_mean_and_std(statistics: Mapping[str, Any]) -> Normalizer:
    mean, std = read_statistics(statistics, "mean", "std")
    return unchanged_where_constant(Normalizer.standard(mean, std))


def _read_range(statistics: Mapping[str, Any], use_percentiles: bool) -> tuple[str, Tensor, Tensor]:
    """Return the names of the statistics that normalize to −1 and to 1, and then their values."""
    names = ("q01", "q99") if use_percentiles else ("min", "max")
    low, high = read_statistics(statistics, *names)
    return " and ".join(names), low, high


def _choose_letterbox(
    settings: Mapping[str, Any], card: ModelCard, saved_ids: Mapping[str, int]
) -> bool | None:
    """Return whether training padded each frame to a square, or None if that is unknown."""
    if not settings.get("use_albumentations"):
        if card.letterbox is False:
            raise InputError(
                "This checkpoint was trained without albumentations, so it always pads its frames "
                "to a square. Remove the card's `letterbox`."
            )
        return True
    if card.letterbox is not None:
        return card.letterbox
    # NVIDIA's code has saved DROID's id in every checkpoint since three weeks before it began to
    # pad, so a checkpoint without that id is older.
    predates_letterbox = bool(saved_ids) and DROID_TAG not in saved_ids
    return False if predates_letterbox else None

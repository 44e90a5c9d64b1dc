"""Read the processing of a GR00T N1.7 checkpoint, as NVIDIA saves it and as lerobot does.

A model card (`card`) holds what the user states about a checkpoint. H is the number of actions in
a predicted chunk, s how many of them run before the next prediction, and N the number of solver
steps. A slot is one of the model's camera inputs.
"""

import itertools
from collections.abc import Mapping
from typing import Any

from torch import nn

from vlatune.errors import InputError, match_choice
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.groot import keys
from vlatune.models.groot.choices import choose_embodiment, default_s, name_all_cameras, open_base
from vlatune.models.groot.config import BACKBONE, read_image_transform, read_shape
from vlatune.models.groot.images import read_native_images
from vlatune.models.groot.processor import GrootProcessorConfig
from vlatune.models.groot.statistics import GroupStatistics
from vlatune.models.transforms.actions import LiberoGripper
from vlatune.models.transforms.normalization import Normalizer
from vlatune.models.vla import lerobot
from vlatune.models.vla.lerobot import ABSOLUTE, ACTION, IMAGES, RELATIVE, RENAME, STATE, Pipeline
from vlatune.models.vla.processor_config import Default, find_tokenizer

FAMILY = "GR00T N1.7"
# An embodiment is GR00T's word for one kind of robot. It has a tag, and an id among the weights.
LIBERO_TAG = "libero_sim"
DEFAULT_EMBODIMENT_IDS = {
    LIBERO_TAG: 2,
    "new_embodiment": 10,
    "oxe_droid_relative_eef_relative_joint": 24,
}
# The robots that nvidia/GR00T-N1.7-3B was trained on. A fine-tune keeps them beside its own.
BASE_MODEL_TAGS = frozenset(
    [
        "oxe_droid_relative_eef_relative_joint",
        "real_g1_relative_eef_relative_joints",
        "real_r1_pro_sharpa_relative_eef",
        "real_r1_pro_sharpa_relative_eef_human",
        "real_r1_pro_sharpa_relative_eef_maxinsights",
        "real_r1_pro_sharpa_relative_eef_mecka",
        "xdof_relative_eef_relative_joint",
        "xdof_relative_eef_relative_joint_subtask",
    ]
)
# NVIDIA's config.json leaves out a key that has these values. lerobot's defaults are different.
NVIDIA_CONFIG_DEFAULTS = {"select_layer": 12, "vl_self_attention_cfg": None}
# lerobot's names for the steps of its processors.
PACK = "groot_n1_7_pack_inputs_v1"  # normalizes the state, and orders the cameras
ENCODE = "groot_n1_7_vlm_encode_v1"  # crops the frames, and tokenizes the prompt
DECODE_BY_GROUP = "groot_n1_7_action_decode_v1"  # unnormalizes each group, such as an arm
DECODE_AS_ONE = "groot_action_unpack_unnormalize_v2"  # unnormalizes the whole action at once
# Each tuple lists steps that a processor file may have, in the order in which they must come. A
# postprocessor has one of the two decoding steps, and after it may make relative actions absolute.
PREPROCESSOR_ORDER = (RENAME, RELATIVE, PACK, ENCODE)
POSTPROCESSOR_ORDERS = ((DECODE_BY_GROUP, ABSOLUTE), (DECODE_AS_ONE, ABSOLUTE))
LEROBOT_FALLBACK_ID = 0  # lerobot's id for an embodiment that its base model's table lacks


def read_native(
    folder: CheckpointFolder, config: Mapping[str, Any], card: ModelCard
) -> GrootProcessorConfig:
    """Read a checkpoint in NVIDIA's layout. `config` is its config.json."""
    card.require_only_keys("this checkpoint", "cameras", "tokenizer", "embodiment", "letterbox")
    keys.require_known_model(config)
    subfolder = processor_subfolder(folder)
    processor_file = folder.json(f"{subfolder}processor_config.json")
    settings = processor_file["processor_kwargs"]
    statistics = folder.json(f"{subfolder}statistics.json")
    ids_file = f"{subfolder}embodiment_id.json"
    embodiment_ids = folder.json(ids_file) if folder.has(ids_file) else DEFAULT_EMBODIMENT_IDS

    usable_tags = [tag for tag in settings["modality_configs"] if statistics.get(tag)]
    tag = choose_embodiment(usable_tags, card, _fine_tuned_tag(usable_tags))
    keys.require_known_processor(processor_file, tag)
    modalities = settings["modality_configs"][tag]
    _refuse_other_encodings(settings, modalities)
    groups = GroupStatistics(
        modalities,
        statistics[tag],
        bool(settings.get("use_percentiles")),
        bool(settings.get("use_relative_action")),
    )
    embodiment_id = int(embodiment_ids[match_choice("embodiment", tag, embodiment_ids)])
    shape = read_shape(folder, {**NVIDIA_CONFIG_DEFAULTS, **config}, embodiment_id)
    H = min(shape.horizon, len(modalities["action"]["delta_indices"]))
    backbone = {"name": settings.get("model_name") or config.get("model_name", BACKBONE)}
    images = read_native_images(settings, config, card.letterbox)
    frame_lags = read_frame_lags(modalities)
    corrections = dict(images.corrections)
    if frame_lags:
        corrections["past_frames"] = (
            f"it now gives the model the frames from {' and '.join(map(str, frame_lags))} steps "
            "before, where it used to repeat the present one"
        )
    return GrootProcessorConfig(
        family=FAMILY,
        layout=f"NVIDIA, embodiment {tag}",
        defaults={
            "H": Default(H, "the action's delta_indices in processor_config.json"),
            "s": default_s(H, tag == LIBERO_TAG),
            "N": _default_N(config, "config.json"),
        },
        cameras=name_all_cameras(modalities["video"]["modality_keys"], card),
        resize=images.resize,
        state_normalizer=groups.state_normalizer(settings.get("clip_outliers", True)),
        action_normalizer=groups.action_normalizer(H),
        action_transforms=groups.action_transforms(libero_gripper=tag == LIBERO_TAG),
        gripper=groups.gripper(),
        groups=groups.modality_groups(libero_gripper=tag == LIBERO_TAG),
        tokenizer_folder=find_tokenizer(folder, card, backbone, "name"),
        shape=shape,
        formalize_prompt=settings.get("formalize_language", True),
        frames_per_camera=len(frame_lags) + 1,
        frame_lags=frame_lags,
        is_letterbox_unknown=images.is_letterbox_unknown,
        corrections=corrections,
        non_square_corrections=images.non_square_corrections,
    )


def processor_subfolder(folder: CheckpointFolder) -> str:
    """Return the prefix of the processor's files, which NVIDIA's final save puts in a subfolder."""
    has_subfolder = folder.has("processor") and not folder.has("statistics.json")
    return "processor/" if has_subfolder else ""


def read_frame_lags(modalities: Mapping[str, Any]) -> tuple[int, ...]:
    """Return how many steps before the present each of a camera's earlier frames was taken."""
    state_steps = modalities["state"].get("delta_indices") or [0]
    if state_steps != [0]:
        raise InputError(
            f"processor_config.json gives the state the delta_indices {state_steps!r:.40}, and "
            f"vlatune gives GR00T only the present state. {keys.WRAPPING_ADVICE}"
        )
    steps = modalities["video"].get("delta_indices") or [0]
    are_integers = isinstance(steps, list) and all(isinstance(step, int) for step in steps)
    if not are_integers or steps[-1] != 0 or any(a >= b for a, b in itertools.pairwise(steps)):
        raise InputError(
            f"processor_config.json gives the video the delta_indices {steps!r:.40}, and vlatune "
            f"takes only ones that rise to 0, the present. {keys.WRAPPING_ADVICE}"
        )
    return tuple(-step for step in steps[:-1])


def read_lerobot(
    folder: CheckpointFolder, config: Mapping[str, Any], card: ModelCard
) -> GrootProcessorConfig:
    """Read a fine-tune in lerobot's layout. `config` is its config.json."""
    card.require_only_keys("this checkpoint", "cameras", "tokenizer", "base")
    pre = Pipeline(folder, lerobot.PREPROCESSOR_FILE, PREPROCESSOR_ORDER)
    post = Pipeline(folder, lerobot.POSTPROCESSOR_FILE, *POSTPROCESSOR_ORDERS)
    _require_known_lerobot_keys(config, pre, post)
    pack = pre[PACK].config
    encode = pre[ENCODE].config
    base, base_config = open_base(folder, config, card)
    keys.require_known_model(base_config, "the base model's config.json")
    tag = pack["embodiment_tag"]
    # The released base model's table lacks "new_embodiment", which most fine-tunes use.
    embodiment_id = int(pack["embodiment_mapping"].get(tag, LEROBOT_FALLBACK_ID))
    shape = read_shape(base, base_config, embodiment_id)
    H = min(shape.horizon, pack["valid_action_horizon"], config["chunk_size"])
    s = min(config["n_action_steps"], H)
    horizon_origin = (
        f"the lesser of chunk_size in config.json and {lerobot.PREPROCESSOR_FILE}'s valid horizon"
    )
    if config.get("num_inference_timesteps") is None:
        default_N = _default_N(base_config, "the base model")
    else:
        default_N = _default_N(config, "config.json")

    state = _range_normalizer(pre[PACK], STATE, pack["clip_outliers"], config["input_features"])
    libero_gripper = _has_libero_gripper(config, tag)
    transforms: list[nn.Module]
    if DECODE_BY_GROUP in post:
        decode = post[DECODE_BY_GROUP].config
        groups = GroupStatistics(
            decode["modality_config"],
            decode["raw_stats"],
            decode["use_percentiles"],
            decode["use_relative_action"],
        )
        actions = groups.action_normalizer(H)
        gripper = groups.gripper()
        transforms = groups.action_transforms(libero_gripper)
        named_groups = groups.modality_groups(libero_gripper)
    else:
        clip = post[DECODE_AS_ONE].config.get("clip_normalized_action", False)
        actions = _range_normalizer(post[DECODE_AS_ONE], ACTION, clip, config["output_features"])
        gripper = (actions.size - 1,) if libero_gripper and actions.size >= 7 else ()
        transforms = [LiberoGripper(index) for index in gripper]
        named_groups = None
    lerobot.require_action_size(config, actions.size)

    slots = _trained_cameras(lerobot.image_features(config), pack.get("video_modality_keys"), pre)
    return GrootProcessorConfig(
        family=FAMILY,
        layout=f"lerobot, embodiment {tag}",
        defaults={
            "H": Default(H, horizon_origin),
            "s": default_s(s, tag == LIBERO_TAG, "n_action_steps in config.json"),
            "N": default_N,
        },
        cameras=name_all_cameras(lerobot.observation_camera_names(slots, pre), card),
        resize=read_image_transform(encode),
        state_normalizer=state,
        action_normalizer=actions,
        action_transforms=transforms
        + lerobot.relative_transforms(pre, post, actions.size, state.size),
        gripper=gripper,
        groups=named_groups,
        tokenizer_folder=find_tokenizer(folder, card, encode, "model_name"),
        shape=shape,
        formalize_prompt=pack["formalize_language"],
        # lerobot loads only the present frame in training, and repeats it as often as the base
        # model has frames. So a fine-tune has never seen a past one, and gets no `frame_lags`.
        frames_per_camera=pack.get("video_horizon") or 1,
    )


def _has_libero_gripper(config: Mapping[str, Any], tag: str) -> bool:
    """Return whether lerobot converts the gripper to LIBERO's −1 (open) and +1 (closed)."""
    transform = str(config.get("action_decode_transform", "auto") or "none").lower()
    match_choice("action_decode_transform", transform, ("auto", "none", "libero"))
    return transform == "libero" or (transform == "auto" and tag == LIBERO_TAG)


def _require_known_lerobot_keys(config: Mapping[str, Any], pre: Pipeline, post: Pipeline) -> None:
    """Decline a fine-tune whose config.json or GR00T steps have a key that would be ignored."""
    lerobot.require_known_config(config, keys.LEROBOT_KEYS, keys.LEROBOT_FIXED)
    tables = [  # each step's file, name, known keys, and keys that must have one value
        (pre, PACK, keys.PACK_KEYS, keys.PACK_FIXED),
        (pre, ENCODE, keys.ENCODE_KEYS, None),
        (post, DECODE_BY_GROUP, keys.DECODE_BY_GROUP_KEYS, None),
        (post, DECODE_AS_ONE, keys.DECODE_AS_ONE_KEYS, None),
    ]
    for pipeline, step, known, fixed in tables:
        step_config = pipeline.config(step)
        lerobot.require_known_keys(f"The step {step}", step_config, known, fixed)
        if step_config.get("modality_config"):
            keys.require_known_modalities(f"the step {step}", step_config["modality_config"])


def _fine_tuned_tag(tags: list[str]) -> str | None:
    """Return the embodiment that the checkpoint was fine-tuned on, or None if that is unclear."""
    added_tags = [tag for tag in tags if tag not in BASE_MODEL_TAGS]
    if len(added_tags) == 1:
        return added_tags[0]
    if LIBERO_TAG in added_tags and "new_embodiment" not in added_tags:
        return LIBERO_TAG
    return None


def _default_N(config: Mapping[str, Any], source: str) -> Default:
    """Return the config's number of solver steps. `source` names the config for the user."""
    return Default(config.get("num_inference_timesteps", 4), f"num_inference_timesteps in {source}")


def _trained_cameras(
    features: list[str], video_keys: list[str] | None, preprocessor: Pipeline
) -> list[str]:
    """Return the image features that lerobot fed the model in training, in that order."""
    renames = preprocessor.config(RENAME).get("rename_map", {})
    available = [renames.get(feature, feature) for feature in features]
    cameras = []
    for name in video_keys or ():
        key = IMAGES + name
        if name == "wrist_image" and key not in available:
            key = f"{IMAGES}image2"  # lerobot's name for LIBERO's wrist camera
        if key in available:
            cameras.append(key)
    return cameras or sorted(available)


def _range_normalizer(
    step: lerobot.ProcessorStep, feature: str, clip: bool, features: Mapping[str, Any]
) -> Normalizer:
    """Return the normalizer with which a lerobot step maps a feature's range to [−1, 1]."""
    if not step.config.get("normalize_min_max", True):
        return Normalizer.identity(features[feature]["shape"][0])
    low, high = step.statistics(feature, "min", "max")
    mode = "q01 and q99" if step.config.get("use_percentiles") else "min and max"
    return Normalizer.between(mode, low, high - low, clip)


def _refuse_other_encodings(settings: Mapping[str, Any], modalities: Mapping[str, Any]) -> None:
    """Refuse the options that NVIDIA's processor honors and lerobot's, the reference, does not."""
    options = {key: settings.get(key) for key in ("use_mean_std", "exclude_state")}
    for modality in ("state", "action"):
        groups = modalities[modality].get("mean_std_embedding_keys")
        options[f"{modality} mean_std_embedding_keys"] = groups
    if settings.get("apply_sincos_state_encoding"):
        options["sin_cos_embedding_keys"] = modalities["state"].get("sin_cos_embedding_keys")
    for option, value in options.items():
        if value:
            raise InputError(
                f"processor_config.json sets {option}, which vlatune does not reproduce."
            )

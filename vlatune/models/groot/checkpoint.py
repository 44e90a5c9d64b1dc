"""GR00T N1.7, as NVIDIA saves it and as lerobot does."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from vlatune.errors import InputError, match_choice
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.groot.config import BACKBONE, read_shape, read_view
from vlatune.models.groot.statistics import GroupStatistics
from vlatune.models.transforms.actions import LiberoGripper
from vlatune.models.transforms.normalization import Normalizer
from vlatune.models.vla import lerobot
from vlatune.models.vla.lerobot import ABSOLUTE, ACTION, IMAGES, RELATIVE, RENAME, STATE, Pipeline
from vlatune.models.vla.recipe import GrootProcessorConfig, name_cameras

FAMILY = "GR00T N1.7"
LIBERO, LIBERO_S = "libero_sim", 8
USUAL_EMBODIMENTS = {LIBERO: 2, "new_embodiment": 10, "oxe_droid_relative_eef_relative_joint": 24}
PACK, ENCODE = "groot_n1_7_pack_inputs_v1", "groot_n1_7_vlm_encode_v1"
BY_GROUP, AS_ONE = "groot_n1_7_action_decode_v1", "groot_action_unpack_unnormalize_v2"
DEFAULT_IMAGES = {
    "image_target_size": (256, 256),
    "image_crop_size": (230, 230),
    "shortest_image_edge": None,
    "crop_fraction": None,
}


def read_native(
    folder: CheckpointFolder, config: Mapping[str, Any], card: ModelCard
) -> GrootProcessorConfig:
    card.allow("this checkpoint", "cameras", "tokenizer", "embodiment")
    inner = "processor/" if folder.has("processor") and not folder.has("statistics.json") else ""
    settings = folder.json(f"{inner}processor_config.json")["processor_kwargs"]
    statistics = folder.json(f"{inner}statistics.json")
    has_numbers = folder.has(f"{inner}embodiment_id.json")
    numbers = folder.json(f"{inner}embodiment_id.json") if has_numbers else USUAL_EMBODIMENTS
    tag = _embodiment([tag for tag in settings["modality_configs"] if statistics.get(tag)], card)
    modalities = settings["modality_configs"][tag]
    _refuse_other_encodings(settings, modalities)
    groups = GroupStatistics(
        modalities,
        statistics[tag],
        bool(settings.get("use_percentiles")),
        bool(settings.get("use_relative_action")),
    )
    shape = read_shape(folder, config, _number(numbers, tag))
    H = min(shape.horizon, len(modalities["action"]["delta_indices"]))
    processor = settings.get("model_name") or config.get("model_name", BACKBONE)
    return GrootProcessorConfig(
        family=FAMILY,
        layout=f"NVIDIA, embodiment {tag}",
        knobs={
            "H": (H, "the action's delta_indices in processor_config.json"),
            "s": _default_s(tag, H, "the whole chunk"),
            "N": _default_N(config, "config.json"),
        },
        cameras=_cameras(modalities["video"]["modality_keys"], card),
        view=read_view(
            settings if settings.get("image_target_size") else settings | DEFAULT_IMAGES
        ),
        state=groups.state_scaling(settings.get("clip_outliers", True)),
        actions=groups.action_scaling(H),
        action_steps=groups.action_steps(libero_gripper=tag == LIBERO),
        gripper=groups.gripper(),
        groups=groups.named(libero_gripper=tag == LIBERO),
        tokenizer=CheckpointFolder(card.tokenizer) if card.tokenizer else folder.beside(processor),
        shape=shape,
        formalise=settings.get("formalize_language", True),
        frames=len(modalities["video"].get("delta_indices") or [0]),
    )


def read_lerobot(
    folder: CheckpointFolder, config: Mapping[str, Any], card: ModelCard
) -> GrootProcessorConfig:
    card.allow("this checkpoint", "cameras", "tokenizer", "base")
    before = Pipeline(folder, lerobot.PREPROCESSOR_FILE, (RENAME, RELATIVE, PACK, ENCODE))
    after = Pipeline(folder, lerobot.POSTPROCESSOR_FILE, (BY_GROUP, ABSOLUTE), (AS_ONE, ABSOLUTE))
    pack, encode = before[PACK].config, before[ENCODE].config
    try:
        base = (
            CheckpointFolder(card.base) if card.base else folder.beside(config["base_model_path"])
        )
        architecture = base.json("config.json")
    except InputError as error:
        raise InputError(
            f"Its architecture is in its base model's config.json. {error} "
            "If the base has moved, name it with `base` in a card."
        ) from error
    tag = pack["embodiment_tag"]
    shape = read_shape(base, architecture, _number(pack["embodiment_mapping"], tag))
    H = min(shape.horizon, pack["valid_action_horizon"], config["chunk_size"])

    state = _range(before[PACK], STATE, pack["clip_outliers"], config["input_features"])
    transform = config.get("action_decode_transform", "auto")
    libero_gripper = transform == "libero" or (transform == "auto" and tag == LIBERO)
    if BY_GROUP in after:
        stated = after[BY_GROUP].config
        keys = ("modality_config", "raw_stats", "use_percentiles", "use_relative_action")
        groups = GroupStatistics(*(stated[key] for key in keys))
        actions, gripper = groups.action_scaling(H), groups.gripper()
        steps, named = groups.action_steps(libero_gripper), groups.named(libero_gripper)
    else:
        clip = after[AS_ONE].config.get("clip_normalized_action", False)
        actions = _range(after[AS_ONE], ACTION, clip, config["output_features"])
        gripper = (actions.size - 1,) if libero_gripper and actions.size >= 7 else ()
        steps, named = list[nn.Module](map(LiberoGripper, gripper)), None
    lerobot.require_action_size(config, actions.size)

    slots = _trained_cameras(
        lerobot.image_features(config), pack.get("video_modality_keys"), before
    )
    has_N = config.get("num_inference_timesteps") is not None
    return GrootProcessorConfig(
        family=FAMILY,
        layout=f"lerobot, embodiment {tag}",
        knobs={
            "H": (
                H,
                "the lesser of chunk_size in config.json and "
                f"{lerobot.PREPROCESSOR_FILE}'s valid horizon",
            ),
            "s": _default_s(tag, min(config["n_action_steps"], H), "n_action_steps in config.json"),
            "N": _default_N(
                *((config, "config.json") if has_N else (architecture, "the base model"))
            ),
        },
        cameras=_cameras(lerobot.observation_camera_names(slots, before), card),
        view=read_view(encode),
        state=state,
        actions=actions,
        action_steps=steps + lerobot.relative_steps(before, after, actions.size, state.size),
        gripper=gripper,
        groups=named,
        tokenizer=CheckpointFolder(card.tokenizer)
        if card.tokenizer
        else folder.beside(encode["model_name"]),
        shape=shape,
        formalise=pack["formalize_language"],
        frames=pack.get("video_horizon") or 1,
    )


def _embodiment(tags: list[str], card: ModelCard) -> str:
    if not tags:
        raise InputError("statistics.json has statistics for none of its embodiments.")
    if card.embodiment:
        return match_choice("embodiment", card.embodiment, tags)
    if len(tags) > 1 and (LIBERO not in tags or "new_embodiment" in tags):
        raise InputError(
            f"It serves several robots. Set `embodiment` in a card to one of: {', '.join(tags)}."
        )
    return LIBERO if LIBERO in tags else tags[0]


def _number(numbers: Mapping[str, int], tag: str) -> int:
    return int(numbers[match_choice("embodiment", tag, numbers)])


def _default_s(tag: str, s: int, origin: str) -> tuple[int, str]:
    return (LIBERO_S, "GR00T's LIBERO protocol") if tag == LIBERO and s > LIBERO_S else (s, origin)


def _default_N(config: Mapping[str, Any], place: str) -> tuple[int, str]:
    return config.get("num_inference_timesteps", 4), f"num_inference_timesteps in {place}"


def _cameras(slots: list[str], card: ModelCard) -> tuple[str, ...]:
    names = name_cameras(slots, card.cameras)
    if len(names) < len(slots):
        raise InputError(f"GR00T has no empty slots: the card must name all of {', '.join(slots)}.")
    return names


def _trained_cameras(features: list[str], wanted: list[str] | None, before: Pipeline) -> list[str]:
    """The cameras that lerobot fed it in training, in that order."""
    renames = before.config(RENAME).get("rename_map", {})
    present = [renames.get(feature, feature) for feature in features]
    keys = [IMAGES + name for name in wanted or ()]
    wrist = f"{IMAGES}wrist_image"
    keys = [f"{IMAGES}image2" if key == wrist and key not in present else key for key in keys]
    return [key for key in keys if key in present] or sorted(present)


def _range(
    step: lerobot.ProcessorStep, feature: str, clip: bool, features: Mapping[str, Any]
) -> Normalizer:
    if not step.config.get("normalize_min_max", True):
        return Normalizer.identity(features[feature]["shape"][0])
    low, high = step.statistics(feature, "min", "max")
    mode = "q01 and q99" if step.config.get("use_percentiles") else "min and max"
    return Normalizer.between(mode, low, high - low, clip)


def _refuse_other_encodings(settings: Mapping[str, Any], modalities: Mapping[str, Any]) -> None:
    """NVIDIA's processor honours these; lerobot's, which vlatune is checked against, does not."""
    stated = {key: settings.get(key) for key in ("use_mean_std", "exclude_state")}
    for modality in ("state", "action"):
        stated[f"{modality} mean_std_embedding_keys"] = modalities[modality].get(
            "mean_std_embedding_keys"
        )
    if settings.get("apply_sincos_state_encoding"):
        stated["sin_cos_embedding_keys"] = modalities["state"].get("sin_cos_embedding_keys")
    if used := [key for key, value in stated.items() if value]:
        raise InputError(f"processor_config.json sets {used[0]}, which vlatune does not reproduce.")

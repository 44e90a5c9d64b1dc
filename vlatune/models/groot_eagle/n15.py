"""Read a GR00T N1.5 checkpoint as NVIDIA's code saves it, with the data config from its card.

A data config chooses, orders and encodes the inputs and the actions. See data_configs.py.

A card is the user's TOML file of what a checkpoint's own files do not say. An embodiment is GR00T's
word for one kind of robot: it has a tag, and an id among the weights. A group is a named part of
the state or the action, such as an arm, and a modality is the video, the state or the action.
A chunk has H actions, of which s are executed before the next chunk, and takes N solver steps.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from vlatune.errors import InputError, match_choice
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.groot_data_config import GrootDataConfig
from vlatune.models.groot.choices import (
    choose_embodiment,
    default_s,
    name_all_cameras,
)
from vlatune.models.groot.statistics import GroupStatistics
from vlatune.models.groot_eagle.config import (
    UNREAD_HEAD_KEYS,
    open_tokenizer,
    read_count,
    read_heads,
    require_known_keys,
    warn_of_unknown_keys,
)
from vlatune.models.groot_eagle.data_configs import DATA_CONFIGS
from vlatune.models.groot_eagle.encodings import (
    BINARY,
    ROTATION_SIZES,
    SIN_COS,
    JoinedNormalizer,
    StateFeature,
    Threshold,
    read_statistics,
    unchanged_where_constant,
)
from vlatune.models.groot_eagle.images import N15_IMAGE_SIDE, CropAndStretch
from vlatune.models.groot_eagle.network import EagleShape
from vlatune.models.groot_eagle.processor import EagleProcessorConfig
from vlatune.models.transforms.normalization import Normalizer
from vlatune.models.vla.processor_config import Default

FAMILY = "GR00T N1.5"
METADATA_FILE = "experiment_cfg/metadata.json"
EMBODIMENT_IDS = {"new_embodiment": 31, "oxe_droid": 17, "agibot_genie1": 26, "gr1": 24}
DEFAULT_PROMPT = "Perform the default behavior."
ROTATION_MODES = ("rotation_6d", "axis_angle")

# The keys of config.json and of its sections that are read, or that cannot change the actions.
CONFIG_KEYS = (
    "action_dim",
    "action_head_cfg",
    "action_horizon",
    "backbone_cfg",
    "compute_dtype",
    "hidden_size",
    "model_dtype",
)
BACKBONE_KEYS = (
    "eagle_path",
    "load_bf16",
    "select_layer",
    "tune_llm",
    "tune_visual",
    "use_flash_attention",
)
HEAD_KEYS = (
    *UNREAD_HEAD_KEYS,
    "action_dim",
    "action_horizon",
    "add_pos_embed",
    "detection_coeff",
    "diffusion_model_cfg",
    "expand_batch",
    "freeze_decode_layer",
    "load_pretrained_det_decode_layer_path",
    "num_inference_timesteps",
    "num_target_vision_tokens",
    "num_timestep_buckets",
    "use_vlln",
    "vl_self_attention_cfg",
)


class Group(NamedTuple):
    """A group of the state or of the action, and how the data config encodes it."""

    name: str
    span: range  # its indices in the whole vector
    mode: str  # the encoding, such as "min_max" or "sin_cos"
    statistics: Mapping[str, Any]
    rotation_type: str | None  # how the data set holds it, if it is a rotation


def read_n15(folder: CheckpointFolder, card: ModelCard) -> EagleProcessorConfig:
    """Read an N1.5 checkpoint in NVIDIA's layout."""
    card.require_only_keys("GR00T N1.5", "cameras", "tokenizer", "embodiment", "data_config")
    config = folder.json("config.json")
    metadata_by_tag = folder.json(METADATA_FILE)
    tag = choose_embodiment(list(metadata_by_tag), card)
    metadata = metadata_by_tag[tag]
    data_config = _choose_data_config(card, metadata)
    shape = read_shape(config, EMBODIMENT_IDS[match_choice("embodiment", tag, EMBODIMENT_IDS)])

    modalities = {
        "state": {"modality_keys": data_config.state_keys},
        "action": {"modality_keys": data_config.action_keys},
    }
    groups = GroupStatistics(modalities, metadata["statistics"], percentiles=False, relative=False)
    state_groups = _read_groups("state", groups, data_config.state_modes, metadata)
    action_groups = _read_groups("action", groups, data_config.action_modes, metadata)
    is_libero = data_config.libero_gripper
    return EagleProcessorConfig(
        family=FAMILY,
        # The order of the cameras and groups changes the actions, so the checkpoint hash has it.
        layout=f"NVIDIA, embodiment {tag}, {_describe_order(data_config)}",
        defaults={
            "H": Default(shape.horizon, "action_horizon in config.json"),
            "s": default_s(shape.horizon, is_libero),
            "N": read_default_N(config, "config.json"),
        },
        cameras=name_all_cameras(data_config.video_keys, card),
        resize=CropAndStretch(N15_IMAGE_SIDE, data_config.crop_scale),
        state_normalizer=JoinedNormalizer.of([_state_normalizer(group) for group in state_groups]),
        action_normalizer=JoinedNormalizer.of([_normalizer(group) for group in action_groups]),
        action_transforms=[
            *_action_transforms(action_groups),
            *groups.action_transforms(is_libero),
        ],
        gripper=groups.gripper(),
        groups=groups.modality_groups(is_libero),
        tokenizer_folder=open_tokenizer(folder, card),
        shape=shape,
        state_features=_state_features(state_groups),
        default_prompt=DEFAULT_PROMPT,
    )


def read_shape(config: Mapping[str, Any], embodiment: int) -> EagleShape:
    """Read the architecture from N1.5's config.json, and refuse a variant."""
    head = config["action_head_cfg"]
    backbone = config["backbone_cfg"]
    warn_of_unknown_keys("config.json", config, CONFIG_KEYS)
    warn_of_unknown_keys("config.json's action_head_cfg", head, HEAD_KEYS)
    require_known_keys(
        "config.json's backbone_cfg",
        backbone,
        BACKBONE_KEYS,
        project_to_dim=None,
        reproject_vision=False,
    )
    dit = head["diffusion_model_cfg"]
    has_norm = head.get("use_vlln", True)  # this also turns on the vision-language attention
    vl_attention_heads = None
    if has_norm:
        blocks = head["vl_self_attention_cfg"]
        vl_attention_heads = read_heads("config.json's vl_self_attention_cfg", blocks, is_dit=False)
    return EagleShape(
        language_layers=read_count(backbone, "select_layer"),
        embodiment=embodiment,
        horizon=read_count(head, "action_horizon"),
        dit_heads=read_heads("config.json's diffusion_model_cfg", dit, is_dit=True),
        dit_norm_eps=dit.get("norm_eps", 1e-5),
        vl_attention_heads=vl_attention_heads,
        text_every=None,
        time_buckets=read_count(head, "num_timestep_buckets", 1000),
        has_norm=has_norm,
        has_positions=head.get("add_pos_embed", True),
    )


def read_default_N(config: Mapping[str, Any], source: str) -> Default:
    """Return the N of an N1.5 config.json. `source` names that file."""
    N = read_count(config["action_head_cfg"], "num_inference_timesteps")
    return Default(N, f"num_inference_timesteps in {source}")


def _choose_data_config(card: ModelCard, metadata: Mapping[str, Any]) -> GrootDataConfig:
    """Return the card's data config, after checking it against the checkpoint's metadata."""
    if card.data_config is None:
        fitting = [name for name, preset in DATA_CONFIGS.items() if not _misfit(preset, metadata)]
        raise InputError(
            "A GR00T N1.5 checkpoint does not record the order and the encoding of its inputs. Set "
            "`data_config` in a card to the --data-config that trained it. Of NVIDIA's own, these "
            f"fit its cameras and groups: {', '.join(fitting) or 'none'}. Write any other as a "
            "[data_config] table, as docs/groot.md shows."
        )
    data_config = card.data_config
    if isinstance(data_config, str):
        # NVIDIA's scripts take its examples as module:Class. Anyone else's module may differ.
        module, _, class_name = data_config.rpartition(":")
        name = class_name if module.startswith("examples.") else data_config
        hint = " Write a data config of your own as a [data_config] table."
        data_config = DATA_CONFIGS[match_choice("data config", name, DATA_CONFIGS, hint)]
    misfit = _misfit(data_config, metadata)
    if misfit:
        raise InputError(f"{misfit} Give the data config that trained the checkpoint.")
    return data_config


def _misfit(data_config: GrootDataConfig, metadata: Mapping[str, Any]) -> str | None:
    """Return a sentence on the first camera or group that the training data lacked, if any."""
    keys_by_modality = {
        "video": data_config.video_keys,
        "state": data_config.state_keys,
        "action": data_config.action_keys,
    }
    for modality, keys in keys_by_modality.items():
        available = metadata["modalities"][modality]
        for key in keys:
            if key not in available:
                return (
                    f"The data config reads the {modality} {key!r}, but {METADATA_FILE} has only: "
                    f"{', '.join(available)}."
                )
    return None


def _describe_order(data_config: GrootDataConfig) -> str:
    return (
        f"cameras {' '.join(data_config.video_keys)}, state {' '.join(data_config.state_keys)}, "
        f"actions {' '.join(data_config.action_keys)}"
    )


def _read_groups(
    modality: str,
    groups: GroupStatistics,
    modes: Mapping[str, str],
    metadata: Mapping[str, Any],
) -> list[Group]:
    """Return the groups of the "state" or the "action"."""
    return [
        Group(
            name=name,
            span=span,
            mode=modes[name],
            statistics=metadata["statistics"][modality][name],
            rotation_type=metadata["modalities"][modality][name].get("rotation_type"),
        )
        for name, span in groups.spans(modality).items()
    ]


def _normalizer(group: Group) -> Normalizer:
    """Return a group's normalizer as it applies to actions, which N1.5 never clips."""
    if group.mode == "mean_std":
        mean, std = read_statistics(group.statistics, "mean", "std")
        return Normalizer.standard(mean, std)
    if group.mode in ("min_max", "q99"):
        names = ("min", "max") if group.mode == "min_max" else ("q01", "q99")
        low, high = read_statistics(group.statistics, *names)
        return Normalizer.between(" and ".join(names), low, high - low)
    return Normalizer.identity(len(group.span))


def _state_normalizer(group: Group) -> Normalizer:
    """Return a state group's normalizer. The modes differ on dimensions that never varied."""
    normalizer = _normalizer(group)
    if group.mode == "min_max":
        return normalizer
    normalizer.clip = group.mode == "q99"
    return unchanged_where_constant(normalizer)


def _state_features(groups: list[Group]) -> list[StateFeature]:
    """Return the encodings of the state's groups that are not affine."""
    features = []
    for group in groups:
        if group.mode in (SIN_COS, BINARY):
            features.append(StateFeature(group.mode, group.span.start, group.span.stop))
        elif group.mode in ROTATION_MODES and group.mode != group.rotation_type:
            kind = str(group.rotation_type)
            if group.mode != "rotation_6d" or ROTATION_SIZES.get(kind) != len(group.span):
                raise _rotation_error("state", group)
            features.append(StateFeature(kind, group.span.start, group.span.stop))
    return features


def _action_transforms(groups: list[Group]) -> list[nn.Module]:
    """Return the transform that thresholds the binary actions, if there are any."""
    binary_indices: list[int] = []
    for group in groups:
        if group.mode == BINARY:
            binary_indices.extend(group.span)
        elif group.mode == SIN_COS:
            raise InputError(
                f"The data config gives the action {group.name} the mode sin_cos, which only a "
                "state can have."
            )
        elif group.mode in ROTATION_MODES and group.mode != group.rotation_type:
            raise _rotation_error("action", group)
    return [Threshold(binary_indices)] if binary_indices else []


def _rotation_error(modality: str, group: Group) -> InputError:
    return InputError(
        f"The data config converts the {modality} {group.name}, which has {len(group.span)} "
        f"numbers and the rotation_type {group.rotation_type}, to {group.mode}. vlatune converts "
        "only a state's quaternion, axis-angle or Euler angles, and only to rotation_6d."
    )

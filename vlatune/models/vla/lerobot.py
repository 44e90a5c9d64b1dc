"""Reads the parts of a lerobot checkpoint that are the same for every model family.

These are its features (the inputs and outputs that config.json lists) and the two processor files.
The preprocessor file lists the steps that lerobot applies to an observation, and the postprocessor
file those for the actions.

A slot is one of the model's camera inputs, which a robot may leave empty. A card is the TOML file
in which a user states what a checkpoint's own files do not. To decline a checkpoint is to raise
UnsupportedVariantError, upon which the loader tries lerobot's own, slower classes.
"""

import json
import logging
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import Weights
from vlatune.models.family import UnsupportedVariantError
from vlatune.models.transforms.actions import AddState
from vlatune.models.transforms.normalization import Normalizer, checked_statistic
from vlatune.models.vla.processor_config import name_cameras

log = logging.getLogger("vlatune")

PREPROCESSOR_FILE = "policy_preprocessor.json"
POSTPROCESSOR_FILE = "policy_postprocessor.json"

# lerobot's names for features. A camera's name follows the prefix IMAGES.
STATE = "observation.state"
ACTION = "action"
IMAGES = "observation.images."
PLACEHOLDER = "empty_camera_"  # in the names of the slots that `empty_cameras` adds
# The camera slots of lerobot's base models, which a fine-tune keeps whatever cameras it has.
BASE_MODEL_SLOT = re.compile(r"observation\.images\.((base|\w+_wrist)_0_rgb|camera[123])")

# lerobot's names for processor steps.
RENAME = "rename_observations_processor"
RELATIVE = "relative_actions_processor"
ABSOLUTE = "absolute_actions_processor"
NORMALIZE = "normalizer_processor"
UNNORMALIZE = "unnormalizer_processor"
TOKENIZE = "tokenizer_processor"
OLD_STEP_NAMES = {"delta_actions_processor": RELATIVE}  # from lerobot 0.5.1
# These steps only batch or move tensors, so they are skipped unless they also change the dtype.
SKIPPED_STEPS = ("to_batch_processor", "device_processor")

# The keys that the shared steps may have. A family checks its own steps with `require_known_keys`.
NORMALIZER_KEYS = ("eps", "features", "norm_map", "normalize_observation_keys")
STEP_KEYS = {
    "to_batch_processor": (),
    "device_processor": ("device", "float_dtype"),
    RENAME: ("rename_map",),
    RELATIVE: ("enabled", "exclude_joints", "action_names"),
    ABSOLUTE: ("enabled",),
    NORMALIZE: NORMALIZER_KEYS,
    UNNORMALIZE: NORMALIZER_KEYS,
    # Padding is masked, and a prompt that would be truncated is refused.
    TOKENIZE: ("max_length", "tokenizer_name", "padding", "padding_side", "truncation"),
}
STEP_FIXED_VALUES = {TOKENIZE: {"task_key": "task"}}

# The keys of config.json that mean the same for every policy. Most concern only training,
# publishing or speed, and a family reads the others.
COMMON_CONFIG_KEYS = frozenset(
    [
        "type",
        "input_features",
        "output_features",
        "normalization_mapping",
        "device",
        "dtype",
        "use_amp",
        "use_peft",
        "push_to_hub",
        "repo_id",
        "private",
        "tags",
        "license",
        "pretrained_path",
        "pretrained_revision",
        "trust_remote_code",
        "gradient_checkpointing",
        "compile_model",
        "compile_mode",
    ]
)
TRAINING_KEY_PREFIXES = ("optimizer_", "scheduler_")


# The statistics that each of lerobot's range normalization modes maps to −1 and to 1.
RANGE_STATISTICS = {
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


def require_known_keys(
    where: str,
    config: Mapping[str, Any],
    known: Collection[str],
    fixed_values: Mapping[str, Any] | None = None,
) -> None:
    """Decline a config that has a key that vlatune would otherwise ignore.

    `known` are the keys that the caller reads, or that cannot change the actions. `fixed_values`
    are those that it can honor at only one value. `where` names the config in the message.
    """
    fixed_values = fixed_values or {}
    for key, value in config.items():
        if key in fixed_values:
            if value != fixed_values[key]:
                raise UnsupportedVariantError(
                    f"{where} sets {key} to {json.dumps(value):.60}, and vlatune's own network "
                    f"runs only {json.dumps(fixed_values[key])}."
                )
        elif key not in known:
            raise UnsupportedVariantError(
                f"{where} has the key {key!r:.60}, which vlatune does not know and which may "
                "change the actions."
            )


def require_known_config(
    config: Mapping[str, Any], known: Collection[str], fixed_values: Mapping[str, Any] | None = None
) -> None:
    """Apply `require_known_keys` to config.json. `known` lists only the family's own keys."""
    training_keys = [key for key in config if key.startswith(TRAINING_KEY_PREFIXES)]
    all_known = {*COMMON_CONFIG_KEYS, *training_keys, *known}
    require_known_keys("config.json", config, all_known, fixed_values)


@dataclass(frozen=True)
class ProcessorStep:
    """A step of a processor file: its config and, if it has statistics, the file that has them."""

    config: Mapping[str, Any]
    folder: CheckpointFolder
    state_file: str | None

    def statistics(self, feature: str, *names: str) -> list[Tensor]:
        """Read the named statistics of a feature, such as its "mean" and "std"."""
        stored = self._open_state()
        keys = [f"{feature}.{name}" for name in names]
        if not all(key in stored for key in keys):
            raise InputError(
                f"The checkpoint lacks the statistics {' and '.join(keys)}, so its units are "
                "unknown. Use a fine-tuned checkpoint, saved with its data set's statistics."
            )
        return [checked_statistic(stored.read(key, *stored.shape(key))) for key in keys]

    def features_with_statistics(self) -> set[str]:
        """Return the features that have statistics, which are those of the training data set."""
        return {key.rpartition(".")[0] for key in self._open_state().names}

    def _open_state(self) -> Weights:
        """Open the step's statistics, which are empty if it has no file of them."""
        files = [self.folder.file(self.state_file)] if self.state_file else []
        return Weights(self.folder.name, files)


class Pipeline(dict[str, ProcessorStep]):
    """The steps of a processor file, by name.

    Each of `orders` lists supported steps in the only order that vlatune can reproduce. A step
    that is in none of them, is repeated, is out of order or has an unknown key raises an
    UnsupportedVariantError. Looking up a step that the file lacks raises a plain InputError.
    """

    def __init__(self, folder: CheckpointFolder, file: str, *orders: Sequence[str]) -> None:
        self._file = file
        for step in folder.json(file)["steps"]:
            name = step.get("registry_name") or step.get("class")
            name = OLD_STEP_NAMES.get(name, name)
            config = step.get("config") or {}
            if name in STEP_KEYS:
                where = f"The step {name} in {file}"
                require_known_keys(where, config, STEP_KEYS[name], STEP_FIXED_VALUES.get(name))
            if name in SKIPPED_STEPS and config.get("float_dtype") in (None, "float32", "float"):
                continue
            is_supported = any(name in order for order in orders)
            if name in self or not is_supported:
                raise UnsupportedVariantError(
                    f"{file} has a step that vlatune cannot run: {name} with {config!s:.100}."
                )
            self[name] = ProcessorStep(config, folder, step.get("state_file"))
        for order in orders:
            step_names = [name for name in self if name in order]
            if step_names != sorted(step_names, key=order.index):
                raise UnsupportedVariantError(
                    f"{file} has its steps in an order that vlatune cannot reproduce."
                )

    def __missing__(self, name: str) -> ProcessorStep:
        raise InputError(
            f"{self._file} lacks the step {name}. Save the checkpoint's processors again."
        )

    def config(self, name: str) -> Mapping[str, Any]:
        """Return the config of an optional step, or an empty one if the file lacks that step."""
        return self[name].config if name in self else {}


def read_normalizer(
    step: ProcessorStep, feature: str, kind: str, features: Mapping[str, Any]
) -> Normalizer:
    """Build the `Normalizer` that does to one feature what lerobot's `step` does.

    `kind` is the feature's type: "STATE", "ACTION" or "VISUAL". `features` is the table of input or
    output features from config.json.
    """
    mode = step.config["norm_map"].get(kind, "IDENTITY")
    eps = step.config.get("eps", 1e-8)
    normalized_keys = step.config.get("normalize_observation_keys")  # None means all of them
    is_excluded = (
        kind != "ACTION" and normalized_keys is not None and feature not in normalized_keys
    )
    if mode == "IDENTITY" or is_excluded:
        size = 1 if kind == "VISUAL" else features[feature]["shape"][0]
        return Normalizer.identity(size)
    if mode == "MEAN_STD":
        mean, std = step.statistics(feature, "mean", "std")
        if kind != "ACTION":  # lerobot adds eps when it normalizes, but not when it unnormalizes
            std = std + eps
        return Normalizer.standard(mean, std)
    if mode not in RANGE_STATISTICS:
        raise InputError(
            f"The checkpoint normalizes {feature} by {mode}, which vlatune does not reproduce."
        )
    low_name, high_name = RANGE_STATISTICS[mode]
    low, high = step.statistics(feature, low_name, high_name)
    width = (high - low).where(high != low, eps)
    return Normalizer.between(f"{low_name} and {high_name}", low, width)


def require_unnormalized_images(preprocessor: Pipeline) -> None:
    """Decline a checkpoint whose preprocessor normalizes the images by their statistics."""
    if preprocessor[NORMALIZE].config["norm_map"].get("VISUAL", "IDENTITY") != "IDENTITY":
        raise UnsupportedVariantError(
            "The checkpoint normalizes its images by statistics, which vlatune does not reproduce."
        )


def warn_of_real_time_chunking(config: Mapping[str, Any]) -> None:
    """Warn if config.json turns on real-time chunking, which here is a command-line option."""
    rtc_config = config.get("rtc_config")
    if isinstance(rtc_config, dict) and rtc_config.get("enabled"):
        log.warning("config.json turns on real-time chunking. Here that takes --join rtc.")


def camera_slots(config: Mapping[str, Any]) -> list[str]:
    """Return the keys of all the config's camera features, in the model's order."""
    return [key for key, feature in config["input_features"].items() if feature["type"] == "VISUAL"]


def image_features(config: Mapping[str, Any]) -> list[str]:
    """Return the keys of the config's camera features, without lerobot's empty placeholders."""
    return [key for key in camera_slots(config) if PLACEHOLDER not in key]


def observation_camera_names(features: Sequence[str], preprocessor: Pipeline) -> list[str]:
    """Return the camera name in an observation for each of the model's image features.

    That name is the feature's key before the preprocessor renames it, without lerobot's prefix.
    """
    rename_map = preprocessor.config(RENAME).get("rename_map", {})
    original_keys = {new: old for old, new in rename_map.items()}
    keys = [original_keys.get(feature, feature) for feature in features]
    return [key.removeprefix(IMAGES).removeprefix("observation.") for key in keys]


class Cameras(NamedTuple):
    """The camera slots of a model that are in use, in the model's order."""

    features: tuple[str, ...]  # each slot's key in config.json
    names: tuple[str, ...]  # the name of its camera in an observation
    corrections: Mapping[str, str]  # how these differ from what vlatune 0.1.0 chose, in words


def read_cameras(
    config: Mapping[str, Any], preprocessor: Pipeline, card_cameras: Mapping[str, str] | None
) -> Cameras:
    """Return the slots that had a camera in training, or else those that the card names.

    This suits a model that masks its empty slots, as pi0 and SmolVLA do.
    """
    features = camera_slots(config)
    slot_names = dict(zip(features, observation_camera_names(features, preprocessor), strict=True))
    trained = _filled_slots(features, preprocessor)
    if card_cameras is not None:
        names = name_cameras(list(slot_names.values()), card_cameras)
        in_use = tuple(key for key in features if slot_names[key] in card_cameras)
        for key in trained:
            if PLACEHOLDER in key and key not in in_use:
                log.warning(
                    "The checkpoint was trained with the camera %s, which the card's `cameras` "
                    "leaves out. Add it there, unless you mean to run without it.",
                    slot_names[key],
                )
        return Cameras(in_use, names, {})

    corrections = {}
    names = name_cameras([slot_names[key] for key in trained], None)
    if trained != image_features(config):
        corrections["camera_slots"] = (
            f"it now reads the cameras that it was trained with ({', '.join(names)}), where it "
            "used to read every slot but those named empty_camera"
        )
    return Cameras(tuple(trained), names, corrections)


def _filled_slots(features: Sequence[str], preprocessor: Pipeline) -> list[str]:
    """Return those of the model's image features that the training data filled.

    A fine-tune keeps all the slots of its base model, and `rename_map` may fill only some of them,
    or fill a placeholder. The statistics name the data set's cameras, before or after the renaming.
    """
    rename_map = preprocessor.config(RENAME).get("rename_map", {})
    renamed_to = set(rename_map.values())
    in_data_set = set()
    if NORMALIZE in preprocessor:
        keys = preprocessor[NORMALIZE].features_with_statistics()
        in_data_set = {rename_map.get(key, key) for key in keys}
    if in_data_set.intersection(features):
        return [key for key in features if key in in_data_set or key in renamed_to]

    filled = [key for key in features if key in renamed_to or PLACEHOLDER not in key]
    # With no statistics to go by, take as empty only a base model's slots after the last that
    # `rename_map` fills. Any other slot is asked of the robot, so that none is dropped in silence.
    base_slots = [key for key in filled if BASE_MODEL_SLOT.fullmatch(key)]
    if renamed_to.intersection(base_slots):
        while base_slots[-1] not in renamed_to:
            filled.remove(base_slots.pop())
    return filled


def require_action_size(config: Mapping[str, Any], size: int) -> None:
    """Refuse a config whose action size differs from `size`, that of the action statistics."""
    config_size = config["output_features"][ACTION]["shape"][0]
    if config_size != size:
        raise InputError(
            f"config.json has actions of {config_size} numbers, but the checkpoint's statistics "
            f"have {size}."
        )


def relative_transforms(
    preprocessor: Pipeline, postprocessor: Pipeline, action_dim: int, state_dim: int
) -> list[nn.Module]:
    """Return the transforms that make the model's actions absolute: none, if they already are."""
    config = preprocessor.config(RELATIVE)
    is_relative = bool(config.get("enabled"))
    is_made_absolute = bool(postprocessor.config(ABSOLUTE).get("enabled"))
    if is_relative != is_made_absolute:
        raise InputError(
            f"{PREPROCESSOR_FILE} and {POSTPROCESSOR_FILE} disagree on whether its actions are "
            "relative. Save the checkpoint's processors again."
        )
    if not is_relative:
        return []
    excluded = indices_matching(config.get("action_names"), config.get("exclude_joints") or ())
    relative_dims = [index for index in range(action_dim) if index not in excluded]
    return [AddState(relative_dims, relative_dims, state_dim)]


def indices_matching(names: Sequence[str] | None, words: Sequence[str]) -> tuple[int, ...]:
    """Return the indices of the `names` that contain any of `words`, ignoring case."""
    return tuple(
        index
        for index, name in enumerate(names or ())
        if any(word and word.lower() in str(name).lower() for word in words)
    )

"""Reads the parts of a lerobot checkpoint that are the same for every model family.

These are the features in config.json and the two processor files. The preprocessor file lists the
steps that lerobot applies to an observation, and the postprocessor file those for the actions.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import Weights
from vlatune.models.transforms.actions import AddState
from vlatune.models.transforms.normalization import Normalizer, checked_statistic

PREPROCESSOR_FILE = "policy_preprocessor.json"
POSTPROCESSOR_FILE = "policy_postprocessor.json"

# lerobot's names for features. A camera's name follows the prefix IMAGES.
STATE = "observation.state"
ACTION = "action"
IMAGES = "observation.images."

# lerobot's names for processor steps.
RENAME = "rename_observations_processor"
RELATIVE = "relative_actions_processor"
ABSOLUTE = "absolute_actions_processor"
NORMALIZE = "normalizer_processor"
UNNORMALIZE = "unnormalizer_processor"
# These steps only batch or move tensors, so they are skipped unless they also change the dtype.
SKIPPED_STEPS = ("to_batch_processor", "device_processor")

# The statistics that each of lerobot's range normalization modes maps to −1 and to 1.
RANGE_STATISTICS = {
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}


@dataclass(frozen=True)
class ProcessorStep:
    """A step of a processor file: its config and, if it has statistics, the file that has them."""

    config: Mapping[str, Any]
    folder: CheckpointFolder
    state_file: str | None

    def statistics(self, feature: str, *names: str) -> list[Tensor]:
        """Read the named statistics of a feature, such as its "mean" and "std"."""
        files = [self.folder.file(self.state_file)] if self.state_file else []
        stored = Weights(self.folder.name, files)
        keys = [f"{feature}.{name}" for name in names]
        if not all(key in stored for key in keys):
            raise InputError(
                f"The checkpoint lacks the statistics {' and '.join(keys)}, so its units are "
                "unknown. Use a fine-tuned checkpoint, saved with its data set's statistics."
            )
        return [checked_statistic(stored.read(key, *stored.shape(key))) for key in keys]


class Pipeline(dict[str, ProcessorStep]):
    """The steps of a processor file, by name.

    Each of `orders` lists supported steps in the only order that vlatune can reproduce. A step
    that is in none of them, is repeated or is out of order raises an InputError. So does looking up
    a step that the file lacks.
    """

    def __init__(self, folder: CheckpointFolder, file: str, *orders: Sequence[str]) -> None:
        self._file = file
        for step in folder.json(file)["steps"]:
            name = step.get("registry_name") or step.get("class")
            config = step.get("config") or {}
            if name in SKIPPED_STEPS and config.get("float_dtype") in (None, "float32", "float"):
                continue
            is_supported = any(name in order for order in orders)
            if name in self or not is_supported:
                raise InputError(
                    f"{file} has a step that vlatune cannot run: {name} with {config!s:.100}. "
                    "To run it, wrap the checkpoint in a class of your own (file.py:Name)."
                )
            self[name] = ProcessorStep(config, folder, step.get("state_file"))
        for order in orders:
            step_names = [name for name in self if name in order]
            if step_names != sorted(step_names, key=order.index):
                raise InputError(f"{file} has its steps in an order that vlatune cannot reproduce.")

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


def image_features(config: Mapping[str, Any]) -> list[str]:
    """Return the keys of the config's camera features, without lerobot's empty placeholders."""
    return [
        key
        for key, feature in config["input_features"].items()
        if feature["type"] == "VISUAL" and "empty_camera_" not in key
    ]


def observation_camera_names(features: Sequence[str], preprocessor: Pipeline) -> list[str]:
    """Return the camera name in an observation for each of the model's image features.

    That name is the feature's key before the preprocessor renames it, without lerobot's prefix.
    """
    rename_map = preprocessor.config(RENAME).get("rename_map", {})
    original_keys = {new: old for old, new in rename_map.items()}
    keys = [original_keys.get(feature, feature) for feature in features]
    return [key.removeprefix(IMAGES).removeprefix("observation.") for key in keys]


def require_action_size(config: Mapping[str, Any], size: int) -> None:
    """Refuse a config whose action size differs from `size`, that of the action statistics."""
    config_size = config["output_features"][ACTION]["shape"][0]
    if config_size != size:
        raise InputError(
            f"config.json has actions of {config_size} numbers, but the checkpoint's statistics "
            f"have {size}."
        )


def relative_steps(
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

"""What lerobot's layout has for every model: its config's features, and its processor files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import Weights
from vlatune.models.transforms.actions import AddState
from vlatune.models.transforms.normalization import Normalizer, checked_statistic

PREPROCESSOR_FILE, POSTPROCESSOR_FILE = "policy_preprocessor.json", "policy_postprocessor.json"
STATE, ACTION, IMAGES = "observation.state", "action", "observation.images."
RENAME, RELATIVE = "rename_observations_processor", "relative_actions_processor"
ABSOLUTE = "absolute_actions_processor"
NORMALIZE, UNNORMALIZE = "normalizer_processor", "unnormalizer_processor"
RANGES = {"MIN_MAX": ("min", "max"), "QUANTILES": ("q01", "q99"), "QUANTILE10": ("q10", "q90")}
PLUMBING = ("to_batch_processor", "device_processor")


@dataclass(frozen=True)
class ProcessorStep:
    config: Mapping[str, Any]
    folder: CheckpointFolder
    state_file: str | None

    def statistics(self, feature: str, *names: str) -> list[Tensor]:
        files = [self.folder.file(self.state_file)] if self.state_file else []
        stored = Weights(self.folder.name, files)
        keys = [f"{feature}.{name}" for name in names]
        if not all(key in stored for key in keys):
            raise InputError(
                f"It lacks the statistics {' and '.join(keys)}, without which its units are "
                "unknown. Use a fine-tuned checkpoint, saved with its data set's statistics."
            )
        return [checked_statistic(stored.read(key, *stored.shape(key))) for key in keys]


class Pipeline(dict[str, ProcessorStep]):
    """A processor file's steps by name. One that vlatune does not know is an error."""

    def __init__(self, folder: CheckpointFolder, file: str, *orders: Sequence[str]) -> None:
        """Each of `orders` lists known steps in the only order that vlatune reproduces."""
        self._file = file
        for step in folder.json(file)["steps"]:
            name, config = step.get("registry_name") or step.get("class"), step.get("config") or {}
            if name in PLUMBING and config.get("float_dtype") in (None, "float32", "float"):
                continue
            if name in self or not any(name in order for order in orders):
                raise InputError(
                    f"{file} has a step that vlatune cannot run: {name} with {config!s:.100}. "
                    "To run it, wrap the checkpoint in a class of your own (file.py:Name)."
                )
            self[name] = ProcessorStep(config, folder, step.get("state_file"))
        for order in orders:
            found = [name for name in self if name in order]
            if found != sorted(found, key=order.index):
                raise InputError(f"{file} has its steps in an order that vlatune cannot reproduce.")

    def __missing__(self, name: str) -> ProcessorStep:
        raise InputError(
            f"{self._file} lacks the step {name}. Save the checkpoint's processors again."
        )

    def config(self, name: str) -> Mapping[str, Any]:
        """The settings of a step that may be absent."""
        return self[name].config if name in self else {}


def read_normalizer(
    step: ProcessorStep, feature: str, kind: str, features: Mapping[str, Any]
) -> Normalizer:
    mode, eps = step.config["norm_map"].get(kind, "IDENTITY"), step.config.get("eps", 1e-8)
    only = step.config.get("normalize_observation_keys")
    if mode == "IDENTITY" or (kind != "ACTION" and only is not None and feature not in only):
        return Normalizer.identity(1 if kind == "VISUAL" else features[feature]["shape"][0])
    if mode == "MEAN_STD":
        mean, std = step.statistics(feature, "mean", "std")
        return Normalizer.standard(mean, std + eps if kind != "ACTION" else std)
    if mode not in RANGES:
        raise InputError(f"It normalises {feature} by {mode}, which vlatune does not reproduce.")
    low, high = step.statistics(feature, *RANGES[mode])
    return Normalizer.between(" and ".join(RANGES[mode]), low, (high - low).where(high != low, eps))


def image_features(config: Mapping[str, Any]) -> list[str]:
    features = config["input_features"].items()
    return [
        key for key, kind in features if kind["type"] == "VISUAL" and "empty_camera_" not in key
    ]


def observation_camera_names(features: Sequence[str], before: Pipeline) -> list[str]:
    """What an observation calls each camera: its key before any renaming, less the prefix."""
    renamed_from = {new: old for old, new in before.config(RENAME).get("rename_map", {}).items()}
    keys = (renamed_from.get(feature, feature) for feature in features)
    return [key.removeprefix(IMAGES).removeprefix("observation.") for key in keys]


def require_action_size(config: Mapping[str, Any], size: int) -> None:
    if (stated := config["output_features"][ACTION]["shape"][0]) != size:
        raise InputError(
            f"config.json has actions of {stated} numbers, and its statistics of {size}."
        )


def relative_steps(
    before: Pipeline, after: Pipeline, action_dim: int, state_dim: int
) -> list[nn.Module]:
    relative = before.config(RELATIVE)
    if bool(relative.get("enabled")) != bool(after.config(ABSOLUTE).get("enabled")):
        raise InputError(
            f"{PREPROCESSOR_FILE} and {POSTPROCESSOR_FILE} disagree on whether its actions are "
            "relative."
        )
    if not relative.get("enabled"):
        return []
    absolute = indices_matching(relative.get("action_names"), relative.get("exclude_joints") or ())
    dimensions = [index for index in range(action_dim) if index not in absolute]
    return [AddState(dimensions, dimensions, state_dim)]


def indices_matching(names: Sequence[str] | None, words: Sequence[str]) -> tuple[int, ...]:
    """The indices of the `names` that contain one of `words`."""
    return tuple(
        index
        for index, name in enumerate(names or ())
        if any(word and word.lower() in str(name).lower() for word in words)
    )

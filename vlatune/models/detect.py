"""Which kind of checkpoint a folder holds."""

import json
import re
from collections.abc import Mapping
from typing import Any, Literal

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder

Layout = Literal["lerobot pi", "lerobot groot", "lerobot diffusion", "native groot", "openpi"]
OLD_GROOT = re.compile(r"gr00t[-_]?n1[._d]?([56])", re.IGNORECASE)


def detect(folder: CheckpointFolder) -> tuple[Layout, Mapping[str, Any]]:
    """The layout and its config.json, or an error that says what this is and what to do."""
    config = folder.json("config.json") if folder.has("config.json") else {}
    _refuse_old_groot(folder, config)
    if config.get("type") in ("pi0", "pi05"):
        return "lerobot pi", config
    if config.get("type") == "groot":
        return "lerobot groot", config
    if config.get("type") == "diffusion":
        if not folder.has("policy_preprocessor.json"):
            raise InputError(
                "It keeps its statistics in its weights, as lerobot once did. Convert it with "
                "`python -m lerobot.processor.migrate_policy_normalization`."
            )
        return "lerobot diffusion", config
    if "gr00tn1d7" in str([config.get("model_type"), config.get("architectures")]).lower():
        return "native groot", config
    if kind := config.get("type") or config.get("model_type"):
        raise InputError(
            f"It holds a model of type {kind!r}. vlatune runs pi0, pi0.5, GR00T N1.7 and "
            "Diffusion Policy; wrap any other flow policy in a class of your own (file.py:Name)."
        )
    is_jax = (
        (folder.path / "params").is_dir() or folder.has("_METADATA") or folder.has("manifest.ocdbt")
    )
    if is_jax and not folder.has("model.safetensors"):
        raise InputError(
            "It is an openpi JAX checkpoint. Convert it with openpi's "
            "examples/convert_jax_model_to_pytorch.py, then write a card: see docs/models.md."
        )
    if folder.has("policy_preprocessor.json"):
        folder.file("config.json")
    if (
        "action_horizon" in config
        or folder.has("model.safetensors")
        or any(folder.path.glob("assets/**/norm_stats.json"))
    ):
        return "openpi", config
    inner = sorted(
        str(path.parent.relative_to(folder.path)) for path in folder.path.glob("*/config.json")
    )
    hint = (
        f"Name one of its subfolders: {', '.join(inner[:8])}"
        if inner
        else "Give a checkpoint's own folder"
    )
    raise InputError(f"It is not a checkpoint: it has no config.json or policy.json. {hint}.")


def _refuse_old_groot(folder: CheckpointFolder, config: Mapping[str, Any]) -> None:
    clues = str([config.get(key) for key in ("model_type", "architectures")])
    if config.get("type") == "groot":
        steps = json.dumps(folder.json("policy_preprocessor.json"))
        clues = "gr00t-n1.5" if "groot_eagle" in steps else ""
        clues += str(config.get("base_model_path")) * str(config.get("base_model_path")).startswith(
            "nvidia/"
        )
    if old := OLD_GROOT.search(clues):
        raise InputError(
            f"It is a GR00T N1.{old[1]} checkpoint, and vlatune runs N1.7, which has another "
            "backbone. Fine-tune nvidia/GR00T-N1.7-3B on the same data."
        )

"""Builds lerobot's policy and processors from a checkpoint, reading only data files.

A card is the user's TOML file about a model. A backbone is a pretrained model, such as a
vision-language model, that a policy's config names and builds on.
"""

import contextlib
import io
import logging
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch

from vlatune.backends.placement import dtype_name
from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.checkpoints.weights import SHARD_INDEX_FILE, WEIGHTS_FILE, Weights
from vlatune.models.family import read_config
from vlatune.models.lerobot_policy.tensors import SkipRandomWeights, fill_policy
from vlatune.models.lerobot_policy.traits import STRICT_LOADERS, TRAITS, Traits
from vlatune.models.vla.lerobot import POSTPROCESSOR_FILE, PREPROCESSOR_FILE, TOKENIZE
from vlatune.plugins import installed_version

# Config values that change how a policy is trained or driven, but not its network.
INFERENCE_SETTINGS = {
    "compile_model": False,
    "gradient_checkpointing": False,
    "pretrained_backbone_weights": None,  # torchvision's, which the checkpoint also holds
    "rtc_config": None,  # vlatune does its own real-time chunking
}
MIXED_PRECISION_KEYS = ("use_amp", "use_bf16")
# The files of a backbone or a tokenizer that hold its config and its vocabulary.
DESCRIPTION_FILES = ("*.json", "*.jinja", "merges.txt", "tokenizer.model")
# The processor steps that name the backbone in order to load its tokenizer.
BACKBONE_STEPS = ("eo1_qwen_processor", "wall_x_tokenizer")

_building_lock = threading.Lock()


class LerobotParts(NamedTuple):
    """lerobot's objects for one checkpoint, and the folders whose files they were built from."""

    policy: Any
    preprocessor: Any
    postprocessor: Any
    sources: list[CheckpointFolder]


def build(
    folder: CheckpointFolder,
    card: ModelCard,
    traits: Traits,
    device: torch.device,
    dtype: torch.dtype | None,
) -> LerobotParts:
    """Build the policy and its processors. The weights come last, since they may be downloaded."""
    is_fp32 = _runs_in_fp32(traits, device, dtype)
    with lerobot_errors("load this checkpoint"), _data_files_only():
        config = _read_config(folder, device, is_fp32)
        if not is_fp32 and not traits.needs_bf16 and dtype not in (None, config.dtype):
            raise InputError(
                "lerobot's classes run this policy in fp32 or in the precision that it was saved "
                f"with, and not in {dtype_name(dtype)}. Leave out --dtype."
            )
        backbones = _open_backbones(config, traits, folder, card)
        _point_at(config, backbones)
        sources = [folder, *backbones.values()]
        for source in sources:
            _refuse_hub_kernels(read_config(source), source.name)
        preprocessor, postprocessor = _build_processors(config, folder, card, sources)
        weight_files = Weights.files_in(folder)
        policy = _construct(config, folder, backbones)
    if is_fp32:
        policy.float()  # before it is filled, so that no stored bits are lost
    if config.type not in STRICT_LOADERS:
        fill_policy(policy, weight_files)
    return LerobotParts(policy.to(device).eval(), preprocessor, postprocessor, sources)


@contextlib.contextmanager
def lerobot_errors(task: str) -> Iterator[None]:
    """Turn an exception from lerobot into an InputError, which says that it cannot do `task`."""
    try:
        yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InputError(
            f"lerobot {installed_version('lerobot')} cannot {task}. {type(error).__name__}: "
            f"{cause:.600}."
        ) from error


def _runs_in_fp32(traits: Traits, device: torch.device, dtype: torch.dtype | None) -> bool:
    """Return whether to convert to fp32. Otherwise the precision is the checkpoint's own."""
    if traits.needs_bf16:
        if dtype not in (None, torch.bfloat16):
            raise InputError("lerobot runs this policy only in bf16. Leave out --dtype.")
        return False
    return dtype == torch.float32 or (dtype is None and device.type == "cpu")


def _read_config(folder: CheckpointFolder, device: torch.device, is_fp32: bool) -> Any:
    """Parse config.json with lerobot, which refuses unknown keys, and set it up for inference."""
    from lerobot.policies.factory import PreTrainedConfig  # this import registers every type
    from lerobot.utils.import_utils import register_third_party_plugins

    if folder.json("config.json")["type"] not in PreTrainedConfig.get_known_choices():
        register_third_party_plugins()
    config = PreTrainedConfig.from_pretrained(folder.path, cli_overrides=[f"--device={device}"])
    settings: dict[str, Any] = dict(INFERENCE_SETTINGS)
    if is_fp32:
        settings |= dict.fromkeys(MIXED_PRECISION_KEYS, False)
        settings["dtype"] = torch.float32
    for key, value in settings.items():
        if hasattr(config, key):
            setattr(config, key, value)
    return config


def _refuse_hub_kernels(config: Mapping[str, Any], source: str) -> None:
    """Refuse a config that names attention code on the hub, which transformers would import."""
    for key, value in config.items():
        if "attn_implementation" in key and "/" in str(value):
            raise InputError(
                f"The config.json of {source} sets {key} to {value}, which is code on the hub, and "
                'vlatune runs no such code. Set it to "sdpa".'
            )
        if isinstance(value, Mapping):
            _refuse_hub_kernels(value, source)


def _build_processors(
    config: Any, folder: CheckpointFolder, card: ModelCard, sources: list[CheckpointFolder]
) -> tuple[Any, Any]:
    """Load the preprocessor and the postprocessor. Append any tokenizer's folder to `sources`."""
    from lerobot.policies.factory import make_pre_post_processors

    preprocessor_steps = folder.json(PREPROCESSOR_FILE)["steps"]
    for step in [*preprocessor_steps, *folder.json(POSTPROCESSOR_FILE)["steps"]]:
        if "registry_name" not in step:
            # lerobot would import the module, and a tokenizer's step would escape the hash.
            raise InputError(
                f"A processor step names the class {step.get('class')}, and vlatune imports "
                "nothing that a checkpoint names. Register the step with lerobot's "
                "ProcessorStepRegistry, and save the processor again."
            )
        if step.get("state_file"):
            folder.file(step["state_file"])  # downloads the file, and adds it to the hash
        for artifact in step.get("artifacts", {}).values():
            _read_artifact(folder, artifact)

    overrides: dict[str, dict[str, Any]] = {}
    for step in preprocessor_steps:
        name = step.get("registry_name")
        if name == "device_processor":
            overrides[name] = {"device": config.device}
        elif name == TOKENIZE or name in BACKBONE_STEPS:
            key = "tokenizer_name" if name == TOKENIZE else "processor_name"
            card_location = card.tokenizer if name == TOKENIZE else card.base
            stated_location = step.get("artifacts", {}).get(key) or step["config"][key]
            tokenizer_folder = _open(folder, card_location, stated_location)
            _description_files(tokenizer_folder)
            sources.append(tokenizer_folder)
            overrides[name] = {key: str(tokenizer_folder.path)}
    if card.tokenizer and TOKENIZE not in overrides:
        raise InputError("The card's 'tokenizer' does not apply to this policy. Remove it.")
    return make_pre_post_processors(config, folder.path, preprocessor_overrides=overrides)


def _read_artifact(folder: CheckpointFolder, name: str) -> None:
    """Add to the hash a file or a folder that a processor step has saved, such as a tokenizer."""
    path = folder.path / name
    if not path.is_dir():
        folder.file(name)
        return
    for pattern in DESCRIPTION_FILES:
        for file in path.glob(pattern):
            folder.file(f"{name}/{file.name}")


def _open(
    folder: CheckpointFolder, card_location: str | None, stated_location: str
) -> CheckpointFolder:
    """Open the folder that the card names, or else the one that the checkpoint names."""
    if card_location:
        return CheckpointFolder(card_location)
    return folder.open_reference(stated_location)


def _description_files(folder: CheckpointFolder) -> list[Path]:
    """Return a backbone's or a tokenizer's small files, which thereby count toward the hash."""
    names = {path.name for pattern in DESCRIPTION_FILES for path in folder.path.glob(pattern)}
    return [folder.file(name) for name in sorted(names - {SHARD_INDEX_FILE})]


def _open_backbones(
    config: Any, traits: Traits, folder: CheckpointFolder, card: ModelCard
) -> dict[str, CheckpointFolder]:
    """Open the backbones by their keys in the config. A card's `base` replaces the first."""
    backbones = {}
    for index, key in enumerate(traits.backbones):
        if key == "jepa_encoder_name" and not config.enable_world_model:
            continue
        card_location = card.base if index == 0 else None
        backbones[key] = _open(folder, card_location, getattr(config, key))
    return backbones


def _construct(
    config: Any, folder: CheckpointFolder, backbones: Mapping[str, CheckpointFolder]
) -> Any:
    """Return the policy, whose weights have yet to be filled in."""
    from lerobot.policies.factory import get_policy_class

    policy_class = get_policy_class(config.type)
    if config.type not in TRAITS:  # its own loader may do more than its constructor does
        return policy_class.from_pretrained(folder.path, config=config)
    with tempfile.TemporaryDirectory() as scratch, SkipRandomWeights(), _silenced():
        for key, backbone in backbones.items():
            setattr(config, key, str(_without_weights(backbone, Path(scratch, key))))
        policy = policy_class(config)
    _point_at(config, backbones)
    return policy


def _point_at(config: Any, backbones: Mapping[str, CheckpointFolder]) -> None:
    """Make the config name each backbone by its local folder."""
    for key, backbone in backbones.items():
        setattr(config, key, str(backbone.path))


def _without_weights(backbone: CheckpointFolder, path: Path) -> Path:
    """Make a copy of a backbone at `path`, with an empty file in the place of its weights.

    A policy's constructor loads its backbone's weights, although the checkpoint holds them too.
    From this copy it builds the same modules, and nothing large is downloaded.
    """
    path.mkdir()
    for file in _description_files(backbone):
        (path / file.name).symlink_to(file.resolve())
    safetensors.torch.save_file({}, path / WEIGHTS_FILE, {"format": "pt"})
    return path


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """Hide the constructor's warnings that a backbone has no weights, and its progress bars."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(previous_level)


@contextlib.contextmanager
def _data_files_only() -> Iterator[None]:
    """Keep this thread from unpickling, and transformers from offering to run a model's code.

    The caller's random generator is also left as it was.
    """
    building_thread = threading.current_thread()

    def guarded_load(file: Any, *args: Any, **kwargs: Any) -> Any:
        if threading.current_thread() is building_thread:
            raise InputError(
                f"lerobot asks for {file}, a pickle, which can run code. Convert it to safetensors."
            )
        return original_load(file, *args, **kwargs)

    with _building_lock, torch.random.fork_rng(devices=[]), contextlib.ExitStack() as replacements:
        original_load = torch.load
        replacements.enter_context(_replaced(torch, "load", guarded_load))
        if installed_version("transformers") != "none":  # ACT does not need it
            from transformers import dynamic_module_utils

            # With no time to answer, it refuses such code and does not ask at the terminal.
            replacements.enter_context(_replaced(dynamic_module_utils, "TIME_OUT_REMOTE_CODE", 0))
        yield


@contextlib.contextmanager
def _replaced(module: Any, name: str, value: Any) -> Iterator[None]:
    """Give a module's attribute another value for the duration of the context."""
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)

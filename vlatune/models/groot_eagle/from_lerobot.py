"""Read a GR00T N1.5 fine-tune from lerobot 0.4 or 0.5. Later releases have only N1.7.

A card is the user's TOML file of what a checkpoint's own files do not say. An embodiment is GR00T's
word for one kind of robot.
A chunk has H actions, of which s are executed before the next chunk, and takes N solver steps.
"""

from collections.abc import Mapping
from typing import Any

from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.groot.choices import RELEASED_DIT, name_all_cameras, open_base
from vlatune.models.groot_eagle import n15
from vlatune.models.groot_eagle.config import (
    TOKENIZER,
    open_tokenizer,
    read_count,
)
from vlatune.models.groot_eagle.images import N15_IMAGE_SIDE, Stretch
from vlatune.models.groot_eagle.processor import EagleProcessorConfig
from vlatune.models.transforms.normalization import Normalizer
from vlatune.models.transforms.text import GROOT_DEFAULT_INSTRUCTION
from vlatune.models.vla import lerobot
from vlatune.models.vla.lerobot import ACTION, RENAME, STATE, Pipeline
from vlatune.models.vla.processor_config import Default

# lerobot's names for the steps of its processors.
PACK = "groot_pack_inputs_v3"
ENCODE = "groot_eagle_encode_v3"
COLLATE = "groot_eagle_collate_v3"
UNPACK = "groot_action_unpack_unnormalize_v1"
STEP_KEYS = {
    PACK: (
        "action_horizon",
        "embodiment_mapping",
        "embodiment_tag",
        "max_action_dim",
        "max_state_dim",
    ),
    ENCODE: (),
    COLLATE: (),
    UNPACK: ("env_action_dim",),
}
# lerobot has no option that changes these, and sets `normalize_min_max` again when it loads.
FIXED_STEP_VALUES = {
    "formalize_language": False,
    "language_key": "task",
    "normalize_min_max": True,
    "state_horizon": 1,
}
# The keys of config.json that are read, or that lerobot's inference never reads.
CONFIG_KEYS = (
    "balance_dataset_weights",
    "balance_trajectory_weights",
    "base_model_path",
    "batch_size",
    "chunk_size",
    "dataloader_num_workers",
    "dataset_paths",
    "embodiment_tag",
    "image_size",
    "lora_alpha",
    "lora_dropout",
    "lora_full_model",
    "lora_rank",
    "max_action_dim",
    "max_state_dim",
    "max_steps",
    "n_action_steps",
    "n_obs_steps",
    "output_dir",
    "report_to",
    "resume",
    "save_steps",
    "tokenizer_assets_repo",
    "tune_diffusion_model",
    "tune_llm",
    "tune_projector",
    "tune_visual",
    "use_bf16",
    "video_backend",
    "warmup_ratio",
)

BASE_MODEL = "nvidia/GR00T-N1.5-3B"
# What matters of that model's config.json is copied here, so that its fine-tunes load offline.
BASE_MODEL_CONFIG = {
    "backbone_cfg": {"select_layer": 12},
    "action_head_cfg": {
        "action_horizon": 16,
        "num_inference_timesteps": 4,
        "diffusion_model_cfg": RELEASED_DIT,
        "vl_self_attention_cfg": {"num_attention_heads": 32, "positional_embeddings": None},
    },
}


def has_eagle_step(folder: CheckpointFolder) -> bool:
    """Return whether a lerobot checkpoint, which states no version, has N1.5's preprocessor."""
    if not folder.has(lerobot.PREPROCESSOR_FILE):
        return False
    steps = folder.json(lerobot.PREPROCESSOR_FILE)["steps"]
    return any(step.get("registry_name") == ENCODE for step in steps)


def read_lerobot(folder: CheckpointFolder, card: ModelCard) -> EagleProcessorConfig:
    """Read a fine-tune in lerobot's layout."""
    card.require_only_keys("lerobot's GR00T N1.5", "cameras", "tokenizer", "base")
    config = folder.json("config.json")
    lerobot.require_known_config(config, CONFIG_KEYS)
    pre = Pipeline(folder, lerobot.PREPROCESSOR_FILE, (RENAME, PACK, ENCODE, COLLATE))
    post = Pipeline(folder, lerobot.POSTPROCESSOR_FILE, (UNPACK,))
    for name, keys in STEP_KEYS.items():
        step = post[name] if name == UNPACK else pre[name]
        lerobot.require_known_keys(f"The step {name}", step.config, keys, FIXED_STEP_VALUES)

    pack = pre[PACK].config
    embodiment_ids = pack["embodiment_mapping"]
    tag = pack["embodiment_tag"]
    base_config = _read_base_config(folder, config, card)
    # lerobot trains any tag that it does not know as embodiment 0.
    shape = n15.read_shape(base_config, embodiment_ids.get(tag, 0))
    H = min(shape.horizon, read_count(pack, "action_horizon"))
    action_normalizer = _range_normalizer(post[UNPACK], ACTION)
    lerobot.require_action_size(config, action_normalizer.size)

    # lerobot feeds the cameras in the alphabetical order of their keys, after any renaming.
    renames = pre.config(RENAME).get("rename_map", {})
    camera_keys = sorted({renames.get(key, key) for key in lerobot.image_features(config)})
    return EagleProcessorConfig(
        family=n15.FAMILY,
        layout=f"lerobot, embodiment {tag}",
        defaults={
            "H": Default(H, f"action_horizon in {lerobot.PREPROCESSOR_FILE}"),
            "s": Default(min(config["n_action_steps"], H), "n_action_steps in config.json"),
            "N": n15.read_default_N(base_config, "the base model"),
        },
        cameras=name_all_cameras(lerobot.observation_camera_names(camera_keys, pre), card),
        resize=Stretch(N15_IMAGE_SIDE),
        state_normalizer=_range_normalizer(pre[PACK], STATE),
        action_normalizer=action_normalizer,
        action_transforms=[],
        gripper=(),
        tokenizer_folder=open_tokenizer(
            folder, card, config.get("tokenizer_assets_repo", TOKENIZER)
        ),
        shape=shape,
        default_prompt=GROOT_DEFAULT_INSTRUCTION,
        prompt_as_list=True,
    )


def _read_base_config(
    folder: CheckpointFolder, config: Mapping[str, Any], card: ModelCard
) -> Mapping[str, Any]:
    """Return the config.json of the model that the fine-tune started from."""
    if not card.base and config["base_model_path"] == BASE_MODEL:
        return BASE_MODEL_CONFIG
    _base, base_config = open_base(folder, config, card)
    return base_config


def _range_normalizer(step: lerobot.ProcessorStep, feature: str) -> Normalizer:
    """Return the normalizer with which a step maps a feature's range to [−1, 1], unclipped."""
    low, high = step.statistics(feature, "min", "max")
    return Normalizer.between("min and max", low, high - low)

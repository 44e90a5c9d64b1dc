"""Read the processing of a pi0 or pi0.5 checkpoint that lerobot saved."""

from collections.abc import Mapping
from typing import Any

from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.pi.processor import PiProcessorConfig
from vlatune.models.transforms.images import Letterbox
from vlatune.models.transforms.text import PiPrompt
from vlatune.models.vla import lerobot
from vlatune.models.vla.lerobot import (
    ABSOLUTE,
    ACTION,
    NORMALIZE,
    RELATIVE,
    RENAME,
    STATE,
    UNNORMALIZE,
    Pipeline,
)
from vlatune.models.vla.processor_config import Default, find_tokenizer, name_cameras

# lerobot's names for steps of its preprocessor.
TOKENIZE = "tokenizer_processor"
STATE_TO_TEXT = "pi05_prepare_state_tokenizer_processor_step"
ADD_NEWLINE = ("pi0_new_line_processor", "smolvla_new_line_processor")
# Keys of config.json.
MEMORY_KEYS = ("use_visual_memory", "use_proprioceptive_memory")
DEFAULT_KEYS = {"H": "chunk_size", "s": "n_action_steps", "N": "num_inference_steps"}


def read(folder: CheckpointFolder, config: Mapping[str, Any], card: ModelCard) -> PiProcessorConfig:
    """Read lerobot's processor files. `config` is the checkpoint's config.json."""
    is_pi05 = config["type"] == "pi05"
    card_keys = ["cameras", "tokenizer", "base"]
    if is_pi05:
        card_keys.append("pad_state_in_prompt")
    card.require_only_keys("this checkpoint", *card_keys)
    for key in MEMORY_KEYS:
        if config.get(key):
            raise InputError(
                f"config.json sets {key}, so it reads past observations, which vlatune's pi0.5 "
                "does not. To run it, wrap the checkpoint in a class of your own (file.py:Name)."
            )
    text_steps = (NORMALIZE, STATE_TO_TEXT, TOKENIZE) if is_pi05 else (*ADD_NEWLINE, TOKENIZE)
    pre = Pipeline(folder, lerobot.PREPROCESSOR_FILE, (RENAME, RELATIVE, NORMALIZE), text_steps)
    post = Pipeline(folder, lerobot.POSTPROCESSOR_FILE, (UNNORMALIZE, ABSOLUTE))
    if pre[NORMALIZE].config["norm_map"].get("VISUAL", "IDENTITY") != "IDENTITY":
        raise InputError(
            "The checkpoint normalizes its images by statistics, which vlatune does not reproduce."
        )

    state = lerobot.read_normalizer(pre[NORMALIZE], STATE, "STATE", config["input_features"])
    actions = lerobot.read_normalizer(
        post[UNNORMALIZE], ACTION, "ACTION", config["output_features"]
    )
    lerobot.require_action_size(config, actions.size)
    state_numbers = state.size if STATE_TO_TEXT in pre else 0  # how many the prompt spells out
    if card.pad_state_in_prompt:
        state_numbers = pre[STATE_TO_TEXT].config.get("max_state_dim", config["max_state_dim"])
    tokenizer_config = pre[TOKENIZE].config
    image_size = config.get("image_resolution", [224])[0]
    slots = lerobot.observation_camera_names(lerobot.image_features(config), pre)
    has_newline = any(step in pre for step in ADD_NEWLINE)
    return PiProcessorConfig(
        family="pi0.5" if is_pi05 else "pi0",
        layout="lerobot",
        defaults={
            knob: Default(config[key], f"{key} in config.json")
            for knob, key in DEFAULT_KEYS.items()
        },
        cameras=name_cameras(slots, card.cameras),
        resize=Letterbox(image_size, antialias=False),
        image_size=image_size,
        state_normalizer=state,
        action_normalizer=actions,
        action_transforms=lerobot.relative_steps(pre, post, actions.size, state.size),
        gripper=lerobot.indices_matching(config.get("action_feature_names"), ["gripper"]),
        tokenizer_folder=find_tokenizer(folder, card, tokenizer_config, "tokenizer_name"),
        prompt=PiPrompt(tokenizer_config["max_length"], state_numbers, newline=has_newline),
        time_periods=(config["min_period"], config["max_period"]),
    )

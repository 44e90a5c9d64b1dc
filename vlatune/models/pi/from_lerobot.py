"""pi0 and pi0.5 as lerobot saves them."""

from collections.abc import Mapping
from typing import Any

from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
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
from vlatune.models.vla.recipe import PiProcessorConfig, name_cameras

TOKENIZE = "tokenizer_processor"
STATE_TEXT = "pi05_prepare_state_tokenizer_processor_step"
NEWLINES = ("pi0_new_line_processor", "smolvla_new_line_processor")
MEMORY_KEYS = ("use_visual_memory", "use_proprioceptive_memory")


def read(folder: CheckpointFolder, config: Mapping[str, Any], card: ModelCard) -> PiProcessorConfig:
    is_pi05 = config["type"] == "pi05"
    card.allow(
        "this checkpoint", "cameras", "tokenizer", "base", *["pad_state_in_prompt"] * is_pi05
    )
    for key in MEMORY_KEYS:
        if config.get(key):
            raise InputError(
                f"Its config.json sets {key}, so it reads past observations, which vlatune's pi0.5 "
                "does not. To run it, wrap the checkpoint in a class of your own (file.py:Name)."
            )
    text_order = (NORMALIZE, STATE_TEXT, TOKENIZE) if is_pi05 else (*NEWLINES, TOKENIZE)
    before = Pipeline(folder, lerobot.PREPROCESSOR_FILE, (RENAME, RELATIVE, NORMALIZE), text_order)
    after = Pipeline(folder, lerobot.POSTPROCESSOR_FILE, (UNNORMALIZE, ABSOLUTE))
    if before[NORMALIZE].config["norm_map"].get("VISUAL", "IDENTITY") != "IDENTITY":
        raise InputError(
            "It normalises its images by statistics, which vlatune does not reproduce."
        )

    state = lerobot.read_normalizer(before[NORMALIZE], STATE, "STATE", config["input_features"])
    actions = lerobot.read_normalizer(
        after[UNNORMALIZE], ACTION, "ACTION", config["output_features"]
    )
    lerobot.require_action_size(config, actions.size)
    state_numbers = state.size if STATE_TEXT in before else 0
    if card.pad_state_in_prompt:
        state_numbers = before[STATE_TEXT].config.get("max_state_dim", config["max_state_dim"])
    tokenizer, side = before[TOKENIZE].config, config.get("image_resolution", [224])[0]
    slots = lerobot.observation_camera_names(lerobot.image_features(config), before)
    keys = {"H": "chunk_size", "s": "n_action_steps", "N": "num_inference_steps"}
    return PiProcessorConfig(
        family="pi0.5" if is_pi05 else "pi0",
        layout="lerobot",
        knobs={knob: (config[key], f"{key} in config.json") for knob, key in keys.items()},
        cameras=name_cameras(slots, card.cameras),
        view=Letterbox(side, antialias=False),
        image_size=side,
        state=state,
        actions=actions,
        action_steps=lerobot.relative_steps(before, after, actions.size, state.size),
        gripper=lerobot.indices_matching(config.get("action_feature_names"), ["gripper"]),
        tokenizer=CheckpointFolder(card.tokenizer)
        if card.tokenizer
        else folder.beside(tokenizer["tokenizer_name"]),
        prompt=PiPrompt(
            tokenizer["max_length"], state_numbers, newline=any(name in before for name in NEWLINES)
        ),
        periods=(config["min_period"], config["max_period"]),
    )

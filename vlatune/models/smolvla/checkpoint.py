"""Read a SmolVLA checkpoint's small files: its config, its processors and its VLM's config.

VLM stands for the vision-language model that SmolVLA builds on, such as SmolVLM2-500M. A card is
the user's TOML file of what a checkpoint's own files do not say. A slot is one of the model's image
inputs, and is empty if no camera fills it.
"""

from collections.abc import Mapping
from typing import Any

from packaging.version import Version

from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.smolvla.architecture import read_architecture
from vlatune.models.smolvla.config import UNREAD_KEYS, SmolVlaConfig
from vlatune.models.smolvla.processor import CornerLetterbox, SmolVlaProcessorConfig
from vlatune.models.vla import aloha, lerobot
from vlatune.models.vla.lerobot import (
    ABSOLUTE,
    ACTION,
    NORMALIZE,
    RELATIVE,
    RENAME,
    STATE,
    TOKENIZE,
    UNNORMALIZE,
    Pipeline,
)
from vlatune.models.vla.processor_config import Default, find_tokenizer
from vlatune.models.vla.vintage import (
    Vintage,
    read_vintage,
)

FAMILY = "SmolVLA"
ADD_NEWLINE = "smolvla_new_line_processor"  # a step of lerobot's preprocessor
FIRST_RELEASE_ON_TRANSFORMERS_5 = "0.5.0"
CARD_KEYS = ("cameras", "tokenizer", "base", "lerobot_version", "shifted_patch_positions")
# The keys of config.json that give H (actions per chunk), s (actions executed from each chunk) and
# N (solver steps per chunk).
DEFAULT_KEYS = {"H": "chunk_size", "s": "n_action_steps", "N": "num_steps"}


def read(
    folder: CheckpointFolder, document: Mapping[str, Any], card: ModelCard
) -> SmolVlaProcessorConfig:
    """Read the checkpoint in `folder`, whose config.json is `document`."""
    config = SmolVlaConfig.read(document)
    if not folder.has(lerobot.PREPROCESSOR_FILE):
        raise InputError(
            f"The checkpoint has no {lerobot.PREPROCESSOR_FILE}. Copy or download all of it. If "
            "lerobot 0.3 or older saved it, convert it with "
            "`python -m lerobot.processor.migrate_policy_normalization`."
        )
    lerobot.require_known_config(document, [*UNREAD_KEYS, *SmolVlaConfig.model_fields])
    # Each tuple lists steps that a pipeline may have, in the order that they must keep.
    text_steps = (ADD_NEWLINE, TOKENIZE)
    pre = Pipeline(folder, lerobot.PREPROCESSOR_FILE, (RENAME, RELATIVE, NORMALIZE), text_steps)
    post = Pipeline(folder, lerobot.POSTPROCESSOR_FILE, (UNNORMALIZE, ABSOLUTE))
    newline_step = f"The step {ADD_NEWLINE} in {lerobot.PREPROCESSOR_FILE}"
    lerobot.require_known_keys(newline_step, pre.config(ADD_NEWLINE), ())
    lerobot.require_unnormalized_images(pre)
    card.require_only_keys("this checkpoint", *CARD_KEYS)

    state = lerobot.read_normalizer(pre[NORMALIZE], STATE, "STATE", document["input_features"])
    actions = lerobot.read_normalizer(
        post[UNNORMALIZE], ACTION, "ACTION", document["output_features"]
    )
    lerobot.require_action_size(document, actions.size)
    if config.adapt_to_pi_aloha and min(state.size, actions.size) < aloha.SIZE:
        raise InputError(
            f"config.json sets adapt_to_pi_aloha, which is for {aloha.SIZE} joints, but the "
            f"statistics have {state.size} state and {actions.size} action numbers."
        )

    cameras = lerobot.read_cameras(document, pre, card.cameras).names
    vintage = read_vintage(folder, document)
    vlm_folder = _find_vlm(folder, config, card)
    architecture = read_architecture(
        config,
        vlm_folder,
        empty_slots=_count_empty_slots(document, config, len(cameras)),
        has_shifted_positions=_has_shifted_positions(vintage, config, card),
    )

    tokenizer_config = pre[TOKENIZE].config
    if not card.tokenizer and tokenizer_config["tokenizer_name"] == config.vlm_model_name:
        tokenizer_folder = vlm_folder  # older checkpoints have no tokenizer of their own
    else:
        tokenizer_folder = find_tokenizer(folder, card, tokenizer_config, "tokenizer_name")
    if config.adapt_to_pi_aloha:
        gripper = tuple(aloha.GRIPPERS)
    else:
        gripper = lerobot.indices_matching(pre.config(RELATIVE).get("action_names"), ["gripper"])
    return SmolVlaProcessorConfig(
        family=FAMILY,
        layout="lerobot",
        defaults={
            knob: Default(getattr(config, key), f"{key} in config.json")
            for knob, key in DEFAULT_KEYS.items()
        },
        cameras=cameras,
        resize=CornerLetterbox(architecture.image_size),
        state_normalizer=state,
        action_normalizer=actions,
        action_transforms=lerobot.relative_transforms(pre, post, actions.size, state.size),
        gripper=gripper,
        tokenizer_folder=tokenizer_folder,
        architecture=architecture,
        max_tokens=tokenizer_config["max_length"],
        ends_with_newline=ADD_NEWLINE in pre,
        adapts_aloha=config.adapt_to_pi_aloha,
    )


def _find_vlm(folder: CheckpointFolder, config: SmolVlaConfig, card: ModelCard) -> CheckpointFolder:
    """Return the folder with the VLM's config.json. The VLM's own weights are never read."""
    if card.base:
        return CheckpointFolder(card.base)
    if card.tokenizer:  # for a LoRA adapter, whose `base` names something else
        tokenizer_folder = CheckpointFolder(card.tokenizer)
        if tokenizer_folder.has("config.json"):
            return tokenizer_folder
    try:
        return folder.open_reference(config.vlm_model_name)
    except InputError as error:
        raise InputError(
            f"SmolVLA needs the config.json of the model that its vlm_model_name names. {error} "
            "If that model has moved, name it with `tokenizer` in a card."
        ) from error


def _count_empty_slots(
    document: Mapping[str, Any], config: SmolVlaConfig, camera_count: int
) -> int:
    """Return how many masked images lerobot adds: one per unfilled slot, up to `empty_cameras`."""
    slots = set(lerobot.camera_slots(document))
    slots |= {f"{lerobot.IMAGES}empty_camera_{index}" for index in range(config.empty_cameras)}
    return min(len(slots) - camera_count, config.empty_cameras)


def _has_shifted_positions(vintage: Vintage, config: SmolVlaConfig, card: ModelCard) -> bool:
    """Return whether the checkpoint was trained with each patch's position off by one.

    transformers 4.55.1 to 4.57 had that rounding error, but only in a float32 vision tower, which
    lerobot builds when `load_vlm_weights` is false. lerobot 0.4 allowed those versions among
    others, and saved no record of the one in use.
    """
    if card.shifted_patch_positions is not None:
        return card.shifted_patch_positions
    if card.lerobot_version:
        may_be_from_0_4 = Version(card.lerobot_version) < Version(FIRST_RELEASE_ON_TRANSFORMERS_5)
    else:
        may_be_from_0_4 = vintage.is_before(FIRST_RELEASE_ON_TRANSFORMERS_5) is not False
    if config.load_vlm_weights or not may_be_from_0_4:
        return False
    raise InputError(
        "This SmolVLA has load_vlm_weights off and may be from lerobot 0.4, so its actions depend "
        "on the version of transformers that trained it. Run `pip show transformers` where it was "
        "trained. In a card, set `shifted_patch_positions = true` for 4.55.1 to 4.57, and false "
        "for any other version."
    )

"""The checks and choices that the checkpoint readers of GR00T N1.5, N1.6 and N1.7 all make.

A card is the user's TOML file of what a checkpoint's own files do not say. An embodiment is
GR00T's word for one kind of robot, and is named by a tag.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from vlatune.errors import InputError, match_choice
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.vla.processor_config import Default, name_cameras

LIBERO_S = 8  # the actions that GR00T's own LIBERO evaluation executes from each chunk
# The settings of the released diffusion transformers (DiT) that differ from their code's defaults.
RELEASED_DIT = {
    "num_attention_heads": 32,
    "positional_embeddings": None,
    "interleave_self_attention": True,
}


def require_values(where: str, config: Mapping[str, Any], **supported_values: Any) -> None:
    """Refuse a config that sets any of these keys to another value. A missing key is accepted.

    `where` names the config in the error message.
    """
    for key, supported in supported_values.items():
        if config.get(key, supported) != supported:
            raise InputError(
                f"{where} sets {key} to {config[key]!r:.60}, but vlatune runs only {supported!r}. "
                "Serve this checkpoint with its own code, and give vlatune that server's address."
            )


def choose_embodiment(tags: Sequence[str], card: ModelCard, obvious_tag: str | None = None) -> str:
    """Return the card's embodiment, or else the only one of `tags`, or else `obvious_tag`."""
    if not tags:
        raise InputError(
            "The checkpoint has statistics for none of its embodiments. Use a fine-tune."
        )
    if card.embodiment:
        return match_choice("embodiment", card.embodiment, tags)
    if len(tags) == 1:
        return tags[0]
    if obvious_tag is None:
        raise InputError(
            "The checkpoint serves several robots. Set `embodiment` in a card to one of: "
            f"{', '.join(tags)}."
        )
    return obvious_tag


def default_s(s: int, is_libero: bool, origin: str = "the whole chunk") -> Default:
    """Return the default s, the number of actions executed from each chunk, with its origin.

    On LIBERO, `s` is capped at the value that GR00T's own evaluation uses.
    """
    if is_libero and s > LIBERO_S:
        return Default(LIBERO_S, "GR00T's LIBERO protocol")
    return Default(s, origin)


def name_all_cameras(slots: Sequence[str], card: ModelCard) -> tuple[str, ...]:
    """Return the observation's camera for every slot, which is one of the model's image inputs."""
    names = name_cameras(slots, card.cameras)
    if len(names) < len(slots):
        raise InputError(f"GR00T has no empty slots: the card must name all of {', '.join(slots)}.")
    return names


def open_base(
    folder: CheckpointFolder, config: Mapping[str, Any], card: ModelCard
) -> tuple[CheckpointFolder, Mapping[str, Any]]:
    """Return the model that a lerobot fine-tune started from, and that model's config.json.

    `folder` and `config` are the fine-tune and its own config.json.
    """
    try:
        if card.base:
            base = CheckpointFolder(card.base)
        else:
            base = folder.open_reference(config["base_model_path"])
        return base, base.json("config.json")
    except InputError as error:
        raise InputError(
            f"The checkpoint's architecture is in its base model's config.json. {error} "
            "If the base has moved, name it with `base` in a card."
        ) from error

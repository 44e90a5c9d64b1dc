"""Checks of NVIDIA's config files that the readers of GR00T N1.5 and N1.6 share.

In each function, `where` names the file or section for an error message. A card is the user's TOML
file of what a checkpoint's own files do not say.
"""

import logging
from collections.abc import Collection, Mapping
from typing import Any

from vlatune.errors import InputError
from vlatune.models.checkpoints.cards import ModelCard
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.groot.choices import require_values
from vlatune.models.groot.keys import BLOCK_FIXED, BLOCK_KEYS

# NVIDIA keeps Eagle's tokenizer in its source tree, and not in checkpoints. This is lerobot's copy.
# N1.5 and N1.6 have the same vocabulary, merges and special tokens.
TOKENIZER = "lerobot/eagle2hg-processor-groot-n1p5"

# The keys that transformers adds to any model's config.
TRANSFORMERS_KEYS = (
    "_name_or_path",
    "_attn_implementation_autoset",
    "architectures",
    "attn_implementation",
    "dtype",
    "model_type",
    "torch_dtype",
    "transformers_version",
)
# The keys of an action head that concern only training, or whose values the tensors' shapes show.
UNREAD_HEAD_KEYS = (
    "backbone_embedding_dim",
    "hidden_size",
    "input_embedding_dim",
    "max_action_dim",
    "max_num_embodiments",
    "max_seq_len",
    "max_state_dim",
    "model_dtype",
    "noise_beta_alpha",
    "noise_beta_beta",
    "noise_s",
    "tune_diffusion_model",
    "tune_projector",
)
# The only values that vlatune runs, for these keys of a stack of transformer blocks.
SUPPORTED_BLOCKS = {
    **BLOCK_FIXED,
    "activation_fn": "gelu-approximate",
    "norm_type": "ada_norm",
    "positional_embeddings": None,
}

log = logging.getLogger("vlatune")


def require_known_keys(
    where: str, config: Mapping[str, Any], known: Collection[str], **supported_values: Any
) -> None:
    """Refuse a config with a key that is not known, or with another value than a supported one."""
    require_values(where, config, **supported_values)
    for key in config:
        if key not in known and key not in supported_values:
            raise InputError(
                f"{where} has the key {key!r}, which NVIDIA's code does not have and which may "
                "change the actions. If it does not, remove it from a copy of the checkpoint."
            )


def warn_of_unknown_keys(where: str, config: Mapping[str, Any], known: Collection[str]) -> None:
    """Log the keys of a model's config that are not known.

    They are not refused, because NVIDIA's code accepts and ignores any key here, and NVIDIA's own
    checkpoints carry keys from its internal training code.
    """
    unknown = sorted(set(config) - {*known, *TRANSFORMERS_KEYS})
    if unknown:
        log.warning(
            "%s has keys that vlatune ignores, as NVIDIA's released code does: %s. If a fork of "
            "that code trained the checkpoint, the actions may be wrong.",
            where,
            ", ".join(unknown),
        )


def read_heads(where: str, blocks: Mapping[str, Any], is_dit: bool) -> int:
    """Return the number of heads in a stack of transformer blocks, and refuse any variant.

    `is_dit` is true for the diffusion transformer (DiT), which runs at every solver step.
    """
    nvidia_defaults = {"positional_embeddings": "sinusoidal", "interleave_self_attention": False}
    with_defaults = {**nvidia_defaults, **blocks}
    if is_dit:
        require_values(where, with_defaults, interleave_self_attention=True)
    require_known_keys(where, with_defaults, BLOCK_KEYS, **SUPPORTED_BLOCKS)
    return read_count(blocks, "num_attention_heads", 8)


def read_count(config: Mapping[str, Any], key: str, default: int | None = None) -> int:
    """Return a positive whole number from a config. With no default, the key is required."""
    value = config[key] if default is None else config.get(key, default)
    if type(value) is not int or value < 1:
        raise InputError(
            f"The checkpoint's {key} is {value!r:.40}, and not a positive whole number. Restore "
            "its config files."
        )
    return value


def open_tokenizer(
    folder: CheckpointFolder, card: ModelCard, name: str = TOKENIZER
) -> CheckpointFolder:
    """Return the tokenizer that the card names, or else the one at `name`."""
    if card.tokenizer:
        return CheckpointFolder(card.tokenizer)
    try:
        return folder.open_reference(name)
    except InputError as error:
        raise InputError(
            f"The checkpoint does not hold its tokenizer. {error} The folders eagle2_hg_model and "
            "Eagle-Block2A-2B-v2 in a clone of Isaac-GR00T also work as the `tokenizer`."
        ) from error

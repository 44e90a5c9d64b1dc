"""The settings of a SmolVLA network that its tensors do not show.

The "prefix" is the vision-language model's pass over the images, the prompt and the state. The
"expert" is a smaller transformer that reads the prefix's keys and values at every solver step.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.family import UnsupportedVariantError
from vlatune.models.smolvla.config import SmolVlaConfig

# The settings that the VLM's config.json must have, where it states them at all.
REQUIRED_VLM_SETTINGS: dict[str, dict[str, Any]] = {
    "text_config": {
        "model_type": "llama",
        "hidden_act": "silu",
        "attention_bias": False,
        "mlp_bias": False,
    },
    "vision_config": {"hidden_act": "gelu_pytorch_tanh"},
}


class Architecture(NamedTuple):
    """The layout of a SmolVLA, from its config.json and that of its vision-language model (VLM).

    The field names are keys of export.json, and are part of the checkpoint hash.
    """

    horizon: int  # actions per chunk
    time_periods: tuple[float, float]  # the time embedding's (shortest, longest) period

    image_size: int  # the side of a square image, in pixels
    vision_heads: int
    vision_norm_eps: float
    # A rounding bug in transformers 4.55.1 to 4.57 gave each patch the position embedding of the
    # patch above and to its left. A model that was trained with that bug must run with it.
    has_shifted_positions: bool
    patches_per_token_side: int  # a square of so many patches per side becomes one image token
    # With image markers, special tokens surround each image. An empty slot is an image input that
    # no camera fills. lerobot masks such an image but not its markers, so with markers the number
    # of empty slots affects the actions.
    has_image_markers: bool
    empty_slots: int

    head_size: int
    norm_eps: float
    vlm_layers: int
    expert_width: int
    # For each of the expert's layers, the VLM layer whose keys and values it reads, and whether it
    # reads only those (cross-attention) or also attends to the earlier actions (self-attention).
    source_layers: tuple[int, ...]
    is_cross_attention: tuple[bool, ...]


def read_architecture(
    config: SmolVlaConfig,
    vlm_folder: CheckpointFolder,
    empty_slots: int,
    has_shifted_positions: bool,
) -> Architecture:
    """Combine the checkpoint's config with its VLM's, whose defaults are those of transformers."""
    vlm = vlm_folder.json("config.json")
    _require_smolvlm(vlm, vlm_folder.name)
    text = vlm["text_config"]
    vision = vlm["vision_config"]
    merge = vlm.get("scale_factor", 2)

    vlm_layers = text["num_hidden_layers"]
    if config.num_vlm_layers > 0:
        vlm_layers = min(vlm_layers, config.num_vlm_layers)
    expert_layers = config.num_expert_layers if config.num_expert_layers > 0 else vlm_layers
    if vlm_layers % expert_layers:
        raise InputError(
            f"config.json has {expert_layers} expert layers, which do not divide the {vlm_layers} "
            "layers of its vision-language model. Restore the file."
        )
    source_layers = tuple(range(0, vlm_layers, vlm_layers // expert_layers))

    return Architecture(
        horizon=config.chunk_size,
        time_periods=(config.min_period, config.max_period),
        image_size=_image_size(config, pixels_per_token=merge * vision.get("patch_size", 32)),
        vision_heads=vision.get("num_attention_heads", 16),
        vision_norm_eps=vision.get("layer_norm_eps", 1e-6),
        has_shifted_positions=has_shifted_positions,
        patches_per_token_side=merge,
        has_image_markers=config.add_image_special_tokens,
        empty_slots=empty_slots if config.add_image_special_tokens else 0,
        head_size=text.get("head_dim") or text["hidden_size"] // text["num_attention_heads"],
        norm_eps=text.get("rms_norm_eps", 1e-6),
        vlm_layers=vlm_layers,
        expert_width=int(text["hidden_size"] * config.expert_width_multiplier),
        source_layers=source_layers,
        is_cross_attention=tuple(_is_cross_attention(config, layer) for layer in source_layers),
    )


def _require_smolvlm(vlm: Mapping[str, Any], name: str) -> None:
    """Decline a VLM that is not a SmolVLM with the usual layers."""
    if vlm.get("model_type") not in ("smolvlm", "idefics3"):
        raise UnsupportedVariantError(
            f"vlatune's SmolVLA builds on SmolVLM, but the model type of {name} is "
            f"{vlm.get('model_type')!r}."
        )
    for part, settings in REQUIRED_VLM_SETTINGS.items():
        for key, required in settings.items():
            if vlm[part].get(key, required) != required:
                raise UnsupportedVariantError(
                    f"{name} has {vlm[part][key]!r} as {part}.{key}, but vlatune's SmolVLA "
                    f"implements only {required!r}."
                )


def _image_size(config: SmolVlaConfig, pixels_per_token: int) -> int:
    """Return the side of the model's images, which must be squares of whole tokens."""
    size = config.resize_imgs_with_padding
    if size is not None:
        width, height = size
        if width == height and width % pixels_per_token == 0:
            return width
    raise UnsupportedVariantError(
        f"config.json has {size} as resize_imgs_with_padding, but vlatune's SmolVLA needs a square "
        f"whose side is a multiple of {pixels_per_token}."
    )


def _is_cross_attention(config: SmolVlaConfig, vlm_layer: int) -> bool:
    """Return whether the expert layer beside this VLM layer attends to the prefix alone."""
    period = config.self_attn_every_n_layers
    is_self_attention = period > 0 and vlm_layer % period == 0
    return "cross" in config.attention_mode and not is_self_attention

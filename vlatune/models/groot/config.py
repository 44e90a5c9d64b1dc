"""Reads GR00T N1.7's architecture and image preprocessing from NVIDIA's config files."""

from collections.abc import Mapping
from typing import Any

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.groot.choices import RELEASED_DIT, require_values
from vlatune.models.groot.network import GrootShape
from vlatune.models.transforms.images import CenterCrop

BACKBONE = "nvidia/Cosmos-Reason2-2B"
# The default backbone's sizes are copied here, so that reading them needs no gated download.
BACKBONE_TEXT = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [24, 20, 20]},
}
BACKBONE_VISION = {
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_heads": 16,
    "out_hidden_size": 2048,
    "deepstack_visual_indexes": [5, 11, 17],
}
# A config that leaves out a section of the action head gets the released model's settings. These
# are for the vision-language attention layers, between the backbone and the diffusion transformer.
RELEASED_VL_ATTENTION = {"num_attention_heads": 32, "positional_embeddings": None, "num_layers": 4}


def read_shape(folder: CheckpointFolder, config: Mapping[str, Any], embodiment: int) -> GrootShape:
    """Read the architecture from a config.json, and refuse a variant that vlatune cannot run.

    `embodiment` is the index of the robot whose state encoder and action layers will be loaded.
    """
    dit = config.get("diffusion_model_cfg", RELEASED_DIT)
    vl_attention = config.get("vl_self_attention_cfg", RELEASED_VL_ATTENTION) or {}
    has_vl_attention = vl_attention.get("num_layers", 0) > 0

    require_values("config.json", config, use_alternate_vl_dit=True, state_history_length=1)
    dit_with_defaults = {"interleave_self_attention": False, **dit}
    require_values(
        "config.json", dit_with_defaults, interleave_self_attention=True, norm_type="ada_norm"
    )
    _require_supported_blocks(dit)
    if has_vl_attention:
        _require_supported_blocks(vl_attention)

    return GrootShape(
        backbone=_read_backbone_config(folder, config.get("model_name", BACKBONE)),
        language_layers=config.get("select_layer", 16),
        embodiment=embodiment,
        horizon=config.get("action_horizon", 40),
        dit_heads=dit.get("num_attention_heads", 8),
        dit_norm_eps=dit.get("norm_eps", 1e-5),
        vl_attention_heads=vl_attention.get("num_attention_heads", 8) if has_vl_attention else None,
        text_every=config.get("attend_text_every_n_blocks", 2),
        time_buckets=config.get("num_timestep_buckets", 1000),
        has_norm=config.get("use_vlln", True),
        has_positions=config.get("add_pos_embed", True),
    )


def read_image_transform(settings: Mapping[str, Any]) -> CenterCrop:
    """Build the image transform that a checkpoint's processor settings describe."""
    target = settings["image_target_size"]
    crop = settings.get("image_crop_size")
    fraction = settings.get("crop_fraction")
    if fraction is None:
        fraction = crop[0] / target[0] if crop else 1
    return CenterCrop(
        target=(target[0], target[1]),
        edge=settings.get("shortest_image_edge") or target[0],
        fraction=fraction if 0 < fraction < 1 else 1,
        letterbox=bool(settings.get("letter_box_transform")),
        by_area=bool(settings.get("use_albumentations")),
    )


def _read_backbone_config(folder: CheckpointFolder, name: str) -> Any:
    """Return the Qwen3VLConfig of the backbone `name`, a folder or a hub id."""
    from transformers import Qwen3VLConfig

    name_without_revision = name.partition("@")[0].rstrip("/")
    if name_without_revision == BACKBONE:
        backbone = Qwen3VLConfig(
            text_config=dict(BACKBONE_TEXT), vision_config=dict(BACKBONE_VISION)
        )
    else:
        backbone = Qwen3VLConfig.from_dict(folder.open_reference(name).json("config.json"))
    text: Any = backbone.text_config
    vision: Any = backbone.vision_config
    _require_value("backbone's rope_type", text.rope_parameters["rope_type"], "default")
    _require_value("language model's hidden_act", text.hidden_act, "silu")
    _require_value("vision tower's hidden_act", vision.hidden_act, "gelu_pytorch_tanh")
    return backbone


def _require_supported_blocks(blocks: Mapping[str, Any]) -> None:
    """Refuse transformer blocks that have their own position embeddings or another activation."""
    with_defaults = {"positional_embeddings": "sinusoidal", **blocks}  # NVIDIA's default
    require_values(
        "config.json", with_defaults, positional_embeddings=None, activation_fn="gelu-approximate"
    )


def _require_value(name: str, value: Any, supported: Any) -> None:
    if value != supported:
        raise InputError(
            f"The checkpoint's {name} is {value!r}, but vlatune runs only N1.7's {supported!r}."
        )

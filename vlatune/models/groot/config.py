"""GR00T N1.7's architecture and image settings, from NVIDIA's config files."""

from collections.abc import Mapping
from typing import Any

from vlatune.errors import InputError
from vlatune.models.checkpoints.folder import CheckpointFolder
from vlatune.models.groot.network import GrootShape
from vlatune.models.transforms.images import CenterCrop

BACKBONE = "nvidia/Cosmos-Reason2-2B"
# Its sizes, so that the architecture needs no gated download.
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
# The released action head, which a config that says nothing means.
RELEASED_DIT = {
    "num_attention_heads": 32,
    "positional_embeddings": None,
    "interleave_self_attention": True,
}
RELEASED_MIXER = {"num_attention_heads": 32, "positional_embeddings": None, "num_layers": 4}


def read_shape(folder: CheckpointFolder, config: Mapping[str, Any], embodiment: int) -> GrootShape:
    from transformers import Qwen3VLConfig

    dit = config.get("diffusion_model_cfg", RELEASED_DIT)
    mixer = config.get("vl_self_attention_cfg", RELEASED_MIXER) or {}
    has_mixer = mixer.get("num_layers", 0) > 0
    _require(config, use_alternate_vl_dit=True, state_history_length=1)
    _require(
        {"interleave_self_attention": False, **dit},
        interleave_self_attention=True,
        norm_type="ada_norm",
    )
    for blocks in [dit, *[mixer] * has_mixer]:
        stated = {"positional_embeddings": "sinusoidal", **blocks}  # upstream's default
        _require(stated, positional_embeddings=None, activation_fn="gelu-approximate")

    name = config.get("model_name", BACKBONE)
    if name.partition("@")[0].rstrip("/") == BACKBONE:
        backbone = Qwen3VLConfig(
            text_config=dict(BACKBONE_TEXT), vision_config=dict(BACKBONE_VISION)
        )
    else:
        backbone = Qwen3VLConfig.from_dict(folder.beside(name).json("config.json"))
    return GrootShape(
        backbone=backbone,
        language_layers=config.get("select_layer", 16),
        embodiment=embodiment,
        horizon=config.get("action_horizon", 40),
        dit_heads=dit.get("num_attention_heads", 8),
        dit_norm_eps=dit.get("norm_eps", 1e-5),
        mixer_heads=mixer.get("num_attention_heads", 8) if has_mixer else None,
        text_every=config.get("attend_text_every_n_blocks", 2),
        time_buckets=config.get("num_timestep_buckets", 1000),
        has_norm=config.get("use_vlln", True),
        has_positions=config.get("add_pos_embed", True),
    )


def read_view(settings: Mapping[str, Any]) -> CenterCrop:
    target, crop = settings["image_target_size"], settings.get("image_crop_size")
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


def _require(config: Mapping[str, Any], **expected: Any) -> None:
    for key, value in expected.items():
        if config.get(key, value) != value:
            raise InputError(f"Its {key} is {config[key]!r}; vlatune runs only N1.7's {value!r}.")

"""The keys that GR00T N1.7's config files may have. A checkpoint with any other is refused.

Each table has known keys, which vlatune reads or which cannot change the actions, and fixed keys,
which it can honor at only one value. Forks of NVIDIA's code add keys that do change the actions.
"""

import json
from collections.abc import Collection, Mapping
from typing import Any

from vlatune.errors import InputError
from vlatune.models.family import UnsupportedVariantError
from vlatune.models.vla import lerobot


def _names(text: str) -> frozenset[str]:
    """Return the keys in a text that lists them with spaces between."""
    return frozenset(text.split())


# The keys of processor_config.json. Some only augment the training data.
PROCESSOR_KEYS = _names("""
    modality_configs model_name formalize_language use_percentiles clip_outliers use_mean_std
    use_relative_action exclude_state apply_sincos_state_encoding max_state_dim max_action_dim
    max_action_horizon use_albumentations letter_box_transform image_target_size image_crop_size
    shortest_image_edge crop_fraction random_rotation_angle color_jitter_params
    extra_augmentation_config state_dropout_prob state_gaussian_noise_std random_history_crop
""")
PROCESSOR_FIXED = {"model_type": "qwen"}
# A modality is one kind of a robot's data, such as its video or its state.
# NVIDIA's code samples "rl_info" and "mask" only in training.
MODALITIES = _names("video state action language rl_info mask")
MODALITY_KEYS = _names("""
    delta_indices modality_keys sin_cos_embedding_keys mean_std_embedding_keys action_configs
""")
ACTION_GROUP_KEYS = _names("rep type format state_key")

# The keys of NVIDIA's config.json. It repeats the processor's, which are read from there alone.
ARCHITECTURE_KEYS = _names("""
    model_type architectures select_layer action_horizon num_inference_timesteps
    num_timestep_buckets attend_text_every_n_blocks use_vlln add_pos_embed use_alternate_vl_dit
    state_history_length diffusion_model_cfg vl_self_attention_cfg
""")
# The tensors' shapes give these sizes.
SIZE_KEYS = _names("""
    backbone_embedding_dim hidden_size input_embedding_dim max_seq_len max_num_embodiments
""")
# NVIDIA's code reads these only in training or in loading, or never. Its "VL padding" is that of
# a batch's shorter prompts, which vlatune always masks.
INERT_KEYS = _names("""
    transformers_version _name_or_path _attn_implementation_autoset dtype torch_dtype model_dtype
    use_cache model_revision load_bf16 use_flash_attention backbone_trainable_params_fp32
    attn_dropout noise_beta_alpha noise_beta_beta noise_s rtc_ramp_rate reproject_vision
    use_albumentations_transforms use_vl_self_attention strict_vl_padding_mask tune_llm tune_visual
    tune_projector tune_diffusion_model tune_vlln tune_linear tune_top_llm_layers
""")
# NVIDIA's own training left these in the fine-tunes that it released, such as GR00T-N1.7-LIBERO,
# and their descendants inherit them. Its public code reads neither these nor the switches below.
RELEASED_FINE_TUNE_KEYS = _names("""
    attn_implementation language_dropout_prob human_embodiment_tags interpolation_steps
""")
MODEL_FIXED = {
    "action_space_prompt": False,
    "do_human_interpolation": False,
    "backbone_model_type": "qwen",
    "use_future_tokens": False,
    "strict_action_padding_mask": False,
}
BLOCK_KEYS = _names("""
    num_attention_heads attention_head_dim num_layers output_dim cross_attention_dim norm_type
    norm_eps activation_fn positional_embeddings interleave_self_attention dropout final_dropout
    upcast_attention compute_dtype num_embeds_ada_norm max_num_positional_embeddings
""")
BLOCK_FIXED = {"attention_bias": True, "norm_elementwise_affine": False}

# The keys of lerobot's config.json, besides those that every lerobot policy has.
LEROBOT_KEYS = _names("""
    chunk_size n_action_steps max_state_dim max_action_dim base_model_path action_decode_transform
    embodiment_tag num_inference_timesteps rtc_ramp_rate use_flash_attention use_relative_actions
    relative_exclude_joints tune_llm tune_visual tune_projector tune_diffusion_model tune_vlln
    tune_top_llm_layers warmup_ratio use_bf16 model_params_fp32 image_size lora_rank lora_alpha
    lora_dropout lora_full_model video_backend balance_dataset_weights balance_trajectory_weights
    dataset_paths output_dir save_steps max_steps batch_size dataloader_num_workers report_to resume
""")
LEROBOT_FIXED = {"n_obs_steps": 1, "tokenizer_assets_repo": None}
# The keys of lerobot's processor steps. lerobot itself overwrites the gripper's from config.json.
PACK_KEYS = _names("""
    action_horizon valid_action_horizon video_horizon max_state_dim max_action_dim
    formalize_language embodiment_tag embodiment_mapping normalize_min_max state_dropout_prob
    clip_outliers use_percentiles video_modality_keys raw_stats modality_config
""")
PACK_FIXED = {"state_horizon": 1, "language_key": "task"}
ENCODE_KEYS = _names("""
    model_name image_crop_size image_target_size shortest_image_edge crop_fraction
    use_albumentations letter_box_transform device
""")
DECODE_BY_GROUP_KEYS = _names("""
    env_action_dim raw_stats modality_config use_percentiles use_relative_action
    action_decode_transform
""")
DECODE_AS_ONE_KEYS = _names("""
    env_action_dim normalize_min_max clip_normalized_action libero_gripper_action
    libero_gripper_binarize
""")

WRAPPING_ADVICE = (
    "To run the checkpoint on the code that trained it, wrap it in a class of your own "
    "(file.py:Name), or give its server's address as --model."
)


def require_known_model(config: Mapping[str, Any], file: str = "config.json") -> None:
    """Refuse an unknown key in NVIDIA's config.json, which lerobot's base models have too."""
    known = PROCESSOR_KEYS | ARCHITECTURE_KEYS | SIZE_KEYS | INERT_KEYS | RELEASED_FINE_TUNE_KEYS
    # Null means that NVIDIA's code uses the default.
    explicit = {
        key: value for key, value in config.items() if value is not None or key not in MODEL_FIXED
    }
    _require_known(file, explicit, known, MODEL_FIXED)
    for section in ("diffusion_model_cfg", "vl_self_attention_cfg"):
        _require_known(f"{section} in {file}", config.get(section) or {}, BLOCK_KEYS, BLOCK_FIXED)


def require_known_processor(document: Mapping[str, Any], tag: str) -> None:
    """Refuse an unknown key in processor_config.json. Of its robots, only `tag` is checked."""
    file = "processor_config.json"
    _require_known(file, document, ("processor_class", "processor_kwargs"))
    settings = document["processor_kwargs"]
    _require_known(file, settings, PROCESSOR_KEYS, PROCESSOR_FIXED)
    require_known_modalities(f"{tag} in {file}", settings["modality_configs"][tag])


def require_known_modalities(where: str, modalities: Mapping[str, Any]) -> None:
    """Refuse an unknown key in the modality config of one robot."""
    _require_known(where, modalities, MODALITIES)
    for name in ("video", "state", "action", "language"):
        modality = modalities.get(name) or {}
        _require_known(f"The {name} of {where}", modality, MODALITY_KEYS)
        for group in modality.get("action_configs") or ():
            _require_known(f"An action group of {where}", group, ACTION_GROUP_KEYS)


def _require_known(
    where: str, table: Any, known: Collection[str], fixed: Mapping[str, Any] | None = None
) -> None:
    """Refuse a table that NVIDIA's code wrote, which lerobot's classes would also get wrong."""
    if not isinstance(table, Mapping):
        raise InputError(f"{where} is {json.dumps(table):.40}, not a table. Restore the file.")
    try:
        lerobot.require_known_keys(where, table, known, fixed)
    except UnsupportedVariantError as error:
        raise InputError(f"{error} {WRAPPING_ADVICE}") from None

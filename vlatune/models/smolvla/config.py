"""The keys of a SmolVLA's config.json. Each one is either honored or known to have no effect."""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from vlatune.errors import InputError
from vlatune.models.vla.lerobot import warn_of_real_time_chunking

# SmolVLA's own keys that vlatune need not read.
UNREAD_KEYS = (
    # The processor files or the tensors' shapes say the same as these.
    "tokenizer_max_length",
    "max_state_dim",
    "max_action_dim",
    # These add only padding, which lerobot masks.
    "prefix_length",
    "pad_language_to",
    # These concern only training or speed.
    "freeze_vision_encoder",
    "train_expert_only",
    "train_state_proj",
    "use_cache",
    # SmolVLA reads only the latest observation, whatever this says.
    "n_obs_steps",
)


class SmolVlaConfig(BaseModel, frozen=True):
    """The keys that affect the actions. A missing key has lerobot's default, as it does there."""

    chunk_size: PositiveInt = 50
    n_action_steps: PositiveInt = 50
    num_steps: PositiveInt = 10
    min_period: PositiveFloat = 4e-3
    max_period: PositiveFloat = 4.0

    resize_imgs_with_padding: tuple[PositiveInt, PositiveInt] | None = (512, 512)
    empty_cameras: NonNegativeInt = 0
    add_image_special_tokens: bool = False
    adapt_to_pi_aloha: bool = False
    use_delta_joint_actions_aloha: bool = False

    vlm_model_name: str = "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    num_vlm_layers: int = 16  # 0 or less keeps all of the vision-language model's layers
    num_expert_layers: int = -1  # 0 or less gives the expert as many layers as that
    expert_width_multiplier: PositiveFloat = 0.75
    attention_mode: str = "cross_attn"
    self_attn_every_n_layers: int = 2  # 0 or less for none

    load_vlm_weights: bool = False  # if false, the vision tower was trained in float32
    rtc_config: dict[str, Any] | None = None  # real-time chunking; vlatune's is `--join rtc`

    @classmethod
    def read(cls, document: Mapping[str, Any]) -> Self:
        """Validate the values of these keys in config.json."""
        try:
            config = cls.model_validate(dict(document))
        except ValidationError as error:
            problem = error.errors()[0]
            raise InputError(
                f"config.json has {problem['input']!r:.40} as {problem['loc'][0]}. "
                f"{problem['msg']}. Restore the file, or save the checkpoint again."
            ) from None
        if config.use_delta_joint_actions_aloha:
            raise InputError(
                "config.json sets use_delta_joint_actions_aloha, which neither lerobot nor vlatune "
                "implements. Run the checkpoint with the code that trained it (file.py:Name)."
            )
        warn_of_real_time_chunking(document)
        return config

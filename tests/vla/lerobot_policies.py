"""Tiny checkpoints of lerobot's policies, and stock lerobot to run them. Nothing here is vlatune's.

lerobot's own classes build and save each checkpoint, with every weight drawn at random.
"""

import contextlib
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from lerobot.configs import FeatureType, PolicyFeature, PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors
from stock_checkpoints import (
    CHAT,
    JOINTS,
    QWEN_TOKENS,
    data_set_statistics,
    randomise,
    save_tokenizer,
    tiny_pi,
)

FRAME_SIZE = (64, 64)
CAMERAS = ("image", "image2")
VOCABULARY = 600
TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": 0,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
CHUNK = {"chunk_size": 6, "n_action_steps": 3}


def _tokenizer(folder, *tokens, **named_tokens):
    tokenizer = save_tokenizer(folder, bos=False)
    tokenizer.add_tokens(list(tokens), special_tokens=True)
    tokenizer.save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=named_tokens)


def _qwen_ids(tokenizer):
    names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
    return dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_TOKENS[2:]), strict=True))


def _qwen_text():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
    return TEXT | {"rope_parameters": rope}


def _qwen_25(folder, *tokens):
    """Save Qwen2.5-VL's processor, and return the arguments of its config."""
    tokenizer = _tokenizer(folder, *tokens)
    transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessor(),
        tokenizer,
        transformers.Qwen2VLVideoProcessor(),
        chat_template=CHAT,
    ).save_pretrained(folder)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "fullatt_block_indexes": [0]}
    return {"text_config": _qwen_text(), "vision_config": vision, **_qwen_ids(tokenizer)}


def smolvla(backbone):
    tokenizer = _tokenizer(
        backbone,
        fake_image_token="<fake>",
        global_image_token="<global>",
        image_token="<image>",
        end_of_utterance_token="<end>",
    )
    transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(), tokenizer, transformers.SmolVLMVideoProcessor()
    ).save_pretrained(backbone)
    config = transformers.SmolVLMConfig(
        text_config=TEXT | {"model_type": "llama", "head_dim": 16},
        vision_config=VISION | {"image_size": 32, "patch_size": 8},
        pad_token_id=0,
    )
    config.save_pretrained(backbone)
    return CHUNK | {
        "vlm_model_name": str(backbone),
        "resize_imgs_with_padding": (32, 32),
        "num_vlm_layers": 2,
        "pad_language_to": "longest",
    }


def eo1(backbone):
    transformers.Qwen2_5_VLForConditionalGeneration(
        transformers.Qwen2_5_VLConfig(**_qwen_25(backbone))
    ).save_pretrained(backbone)
    return CHUNK | {
        "vlm_base": str(backbone),
        "dtype": torch.float32,
        "image_min_pixels": 56**2,
        "image_max_pixels": 56**2,
    }


def wall_x(backbone):
    from lerobot.policies.wall_x.qwen_model import Qwen2_5_VLConfig
    from safetensors.torch import save_file

    arguments = _qwen_25(backbone, "<|action|>", "<|propri|>", "<|action_fast|>")
    expert = {"hidden_size": 32, "intermediate_size": 48, "hidden_act": "silu"}
    arguments["text_config"] |= {
        "num_experts": 2,
        "experts": [expert, expert],
        "dim_inputs": [32, 32],
        "dof_config": {"all": 20},
        "mlp_moe": True,
    }
    Qwen2_5_VLConfig(**arguments, agent_pos_config={"all": 20}).save_pretrained(backbone)
    save_file({}, backbone / "model.safetensors")
    return CHUNK | {"pretrained_name_or_path": str(backbone)}


def evo1(backbone):
    tokenizer = _tokenizer(backbone, "<IMG_CONTEXT>", "<img>", "</img>")
    config = transformers.InternVLConfig(
        text_config=TEXT | {"model_type": "qwen2"},
        vision_config=VISION | {"image_size": (56, 56)},
        image_token_id=tokenizer.convert_tokens_to_ids("<IMG_CONTEXT>"),
        image_seq_length=4,
    )
    transformers.InternVLModel(config).save_pretrained(backbone)
    sizes = {"embed_dim": 32, "hidden_dim": 32, "state_hidden_dim": 32, "num_heads": 2}
    return CHUNK | {
        "vlm_model_name": str(backbone),
        "dtype": torch.float32,
        "image_resolution": (56, 56),
        "num_layers": 2,
        "num_inference_timesteps": 4,
        **sizes,
    }


def vla_jepa(backbone):
    tokenizer = _tokenizer(backbone)
    pixels = {"patch_size": 16, "size": {"shortest_edge": 64**2, "longest_edge": 64**2}}
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**pixels),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(),
        chat_template=CHAT,
    ).save_pretrained(backbone)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 24, "num_heads": 2}
    vision |= {"out_hidden_size": 32, "deepstack_visual_indexes": [0]}
    config = transformers.Qwen3VLConfig(
        text_config=_qwen_text() | {"head_dim": 16},
        vision_config=vision,
        tie_word_embeddings=True,
        **_qwen_ids(tokenizer),
    )
    transformers.Qwen3VLForConditionalGeneration(config).save_pretrained(backbone)
    encoder = backbone / "encoder"
    sizes = {"pred_hidden_size": 24, "pred_num_hidden_layers": 1, "pred_num_attention_heads": 2}
    encoder_config = transformers.VJEPA2Config(
        hidden_size=24, num_hidden_layers=1, num_attention_heads=2, crop_size=64, **sizes
    )
    transformers.VJEPA2Model(encoder_config).save_pretrained(encoder)
    transformers.VJEPA2VideoProcessor().save_pretrained(encoder)
    return CHUNK | {
        "qwen_model_name": str(backbone),
        "jepa_encoder_name": str(encoder),
        "dtype": torch.float32,
        "predictor_depth": 1,
        "predictor_num_heads": 2,
        "action_hidden_size": 32,
        "action_num_layers": 2,
        "action_num_heads": 2,
        "action_attention_head_dim": 16,
        "num_embodied_action_tokens_per_instruction": 4,
    }


def pi05(backbone):
    save_tokenizer(backbone, bos=True)
    return CHUNK | {
        "text_tokenizer_name": str(backbone),
        "image_resolution": (56, 56),
        "tokenizer_max_length": 100,
        "action_feature_names": JOINTS,
    }


def act(backbone):
    sizes = {"dim_model": 32, "n_heads": 2, "dim_feedforward": 48, "n_encoder_layers": 1}
    return CHUNK | sizes | {"n_vae_encoder_layers": 1, "pretrained_backbone_weights": None}


def vqbet(backbone):
    sizes = {"gpt_n_layer": 1, "gpt_n_head": 2, "gpt_input_dim": 32, "gpt_output_dim": 32}
    sizes |= {"gpt_hidden_dim": 32, "vqvae_embedding_dim": 8, "vqvae_enc_hidden_dim": 16}
    return sizes | {
        "n_obs_steps": 3,
        "action_chunk_size": 4,
        "crop_shape": (56, 56),
        "bet_softmax_temperature": 10.0,
        "pretrained_backbone_weights": None,
    }


def multi_task_dit(backbone):
    backbone = backbone / "clip"  # lerobot asks for this word in the name
    save_tokenizer(backbone, bos=True)
    config = transformers.CLIPConfig(
        text_config=TEXT | {"eos_token_id": 2},
        vision_config=VISION | {"image_size": 64, "patch_size": 16},
    )
    transformers.CLIPModel(config).save_pretrained(backbone)
    return {
        "vision_encoder_name": str(backbone),
        "text_encoder_name": str(backbone),
        "image_crop_shape": None,
        "horizon": 8,
        "n_action_steps": 3,
        "num_inference_steps": 2,
        "hidden_dim": 32,
        "num_layers": 1,
        "num_heads": 2,
    }


def xvla(backbone):
    save_tokenizer(backbone, bos=True)
    text = {"model_type": "bart", "vocab_size": VOCABULARY, "d_model": 32}
    for side in ("encoder", "decoder"):
        text |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 48}
    vision = {"embed_dim": [8] * 4, "depths": [1] * 4, "num_heads": [2] * 4, "num_groups": [2] * 4}
    return CHUNK | {
        "florence_config": {"text_config": text, "vision_config": vision | {"projection_dim": 32}},
        "tokenizer_name": str(backbone),
        "action_mode": "auto",
        "hidden_size": 32,
        "depth": 1,
        "num_heads": 2,
    }


# Each function saves what the policy reads of its backbone, and returns the policy's settings.
SETTINGS = {
    function.__name__: function
    for function in (smolvla, eo1, wall_x, evo1, vla_jepa, pi05, act, vqbet, multi_task_dit, xvla)
} | {"pi0": pi05}


@contextlib.contextmanager
def tiny_networks():
    """lerobot fixes the sizes of pi's networks in its code, and takes ResNets by name."""
    from torchvision.models import resnet

    def small_resnet(weights, **arguments):
        assert weights is None, "nothing may be downloaded"
        with mock.patch.object(resnet.ResNet, "_make_layer", one_convolution):
            return resnet.ResNet(resnet.BasicBlock, [1] * 4, num_classes=1, **arguments)

    def one_convolution(network, block, planes, *_, stride=1, **__):
        layer = torch.nn.Conv2d(network.inplanes, planes, 1, stride)
        network.inplanes = planes
        return layer

    with tiny_pi(), mock.patch("torchvision.models.resnet18", small_resnet):
        yield


def save(folder, kind, cameras=CAMERAS, statistics=None, renames=None, **settings):
    """Save a checkpoint of the type `kind` in folder/policy, and return that path."""
    statistics = dict(statistics or data_set_statistics())
    inputs = {}
    for camera in cameras:
        key = f"observation.images.{camera}"
        inputs[key] = PolicyFeature(FeatureType.VISUAL, (3, *FRAME_SIZE))
        colors = torch.tensor([0.4, 0.5, 0.6]).view(3, 1, 1)
        statistics[key] = {"mean": colors, "std": colors / 2}
    state_shape = tuple(statistics["observation.state"]["mean"].shape)
    inputs["observation.state"] = PolicyFeature(FeatureType.STATE, state_shape)
    action = PolicyFeature(FeatureType.ACTION, tuple(statistics["action"]["mean"].shape))
    config = make_policy_config(
        kind,
        device="cpu",
        input_features=inputs,
        output_features={"action": action},
        **SETTINGS[kind](Path(folder, "backbone")) | settings,
    )
    policy = get_policy_class(kind)(config)
    randomise(policy)
    path = Path(folder, "policy")
    policy.save_pretrained(path)
    before, after = make_pre_post_processors(config, dataset_stats=statistics)
    if renames:
        before.steps[0].rename_map = renames
    before.save_pretrained(path)
    after.save_pretrained(path)
    return path


class StockPolicy:
    """A checkpoint as lerobot loads it, in fp32. `settings` replace those of its config."""

    def __init__(self, folder, **settings):
        config = PreTrainedConfig.from_pretrained(folder)
        for key, value in settings.items():
            assert hasattr(config, key)
            setattr(config, key, value)
        policy = get_policy_class(config.type).from_pretrained(folder, config=config, strict=True)
        self.policy = policy if config.type == "wall_x" else policy.float()  # it needs bf16
        self.before, self.after = make_pre_post_processors(config, pretrained_path=folder)

    def batch(self, fields, row):
        batch = {
            "observation.state": torch.tensor(fields["state"][[row]]),
            "task": [fields["prompt"][row]],
        }
        for name, frames in fields["images"].items():
            images = torch.tensor(frames[[row]]).permute(0, 3, 1, 2) / 255
            batch[f"observation.images.{name}"] = images
        return self.before(batch)

    @torch.inference_mode()
    def chunks(self, fields, noise=None, **options):
        """Return the chunk of each row, one call each."""
        chunks = []
        for row in range(len(fields["state"])):
            if noise is not None:
                options["noise"] = torch.tensor(noise[[row]])
            self.policy.reset()
            chunk = self.policy.predict_action_chunk(self.batch(fields, row), **options)
            chunks.append(self.after(chunk).numpy())
        return np.concatenate(chunks)

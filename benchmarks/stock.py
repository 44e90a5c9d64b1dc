"""Stock lerobot from raw observation to actions: the reference. It shares no code with vlatune."""

import contextlib
import json
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.policies.groot.configuration_groot import GrootConfig
from stock_checkpoints import PROMPTS, features, groot_backbone, tiny_pi


def observation(cameras, state_dim=8, size=(256, 256), rows=3):
    """The fields of a batch with smooth but detailed images, and prompts of unequal length."""
    generator = np.random.default_rng(0)
    y, x = np.indices(size)[..., None]

    def frames():
        waves = np.sin(x * generator.uniform(0, 0.1, (rows, 1, 1, 3)) + y * 0.03)
        return np.uint8(128 + 80 * waves + generator.uniform(-45, 45, (rows, *size, 3)))

    return {
        "state": np.float32(generator.normal(0, 0.6, (rows, state_dim))),
        "images": {name: frames() for name in cameras},
        "prompt": PROMPTS[:rows],
    }


class Stock:
    def __init__(self, folder, tiny=True, bf16=False, device="cpu"):
        folder = Path(folder)
        stated = json.loads((folder / "config.json").read_text())
        self.is_groot = stated.get("type") not in ("pi0", "pi05")
        config = (
            PreTrainedConfig.from_pretrained(folder) if "type" in stated else _native_config(folder)
        )
        self.device = config.device = device
        if self.is_groot:
            config.use_bf16 = bf16
            config.n_action_steps = config.chunk_size  # or it cuts the chunk short
            patches = groot_backbone(config.base_model_path)
        else:
            config.dtype = "bfloat16" if bf16 else "float32"
            patches = tiny_pi() if tiny else contextlib.nullcontext()
        with patches:
            cls = get_policy_class(config.type)
            self.policy = (
                cls.from_pretrained(folder, config=config) if "type" in stated else cls(config)
            )
            self.before, self.after = make_pre_post_processors(
                config,
                pretrained_path=str(folder),
                preprocessor_overrides={"device_processor": {"device": device}},
            )
        self.policy.to(device)

    def compile(self):
        """As lerobot's `compile_model` does for pi, and NVIDIA's own benchmark for GR00T."""
        if self.is_groot:
            owner, name = self.policy._groot_model.action_head.model, "forward"
        else:
            owner, name = self.policy.model, "sample_actions"
        setattr(owner, name, torch.compile(getattr(owner, name), mode="max-autotune"))

    def sample(self, fields, N, noise):
        """Row by row: batch 1 is the truth."""
        return np.concatenate([self._row(fields, row, N, noise) for row in range(len(noise))])

    @torch.inference_mode()
    def _row(self, fields, row, N, noise):
        batch = {
            "observation.state": torch.tensor(fields["state"][[row]]),
            "task": [fields["prompt"][row]],
        }
        for name, frames in fields["images"].items():
            batch[f"observation.images.{name}"] = (
                torch.tensor(frames[[row]]).permute(0, 3, 1, 2) / 255
            )
        batch, draw = self.before(batch), torch.tensor(noise[[row]], device=self.device)
        if self.is_groot:  # it takes neither N nor noise as an argument
            self.policy._groot_model.action_head.num_inference_timesteps = N
            with mock.patch("torch.randn", lambda size, dtype, device: draw.to(device, dtype)):
                chunk = self.policy.predict_action_chunk(batch)
        else:
            chunk = self.policy.predict_action_chunk(batch, noise=draw, num_steps=N)
        return self.after(chunk.float()).cpu().numpy()


def _native_config(folder):
    ((tag, numbers),) = json.loads((folder / "statistics.json").read_text()).items()
    sizes = [
        sum(len(group["min"]) for group in numbers[kind].values()) for kind in ("state", "action")
    ]
    return GrootConfig(
        base_model_path=str(folder), embodiment_tag=tag, device="cpu", **features(["any"], *sizes)
    )

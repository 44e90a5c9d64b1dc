"""Stock lerobot from raw observation to actions: the reference. It shares no code with vlatune."""

import contextlib
import json
from pathlib import Path

import numpy as np
import torch
from lerobot.configs import PreTrainedConfig
from lerobot.policies.factory import get_policy_class, make_pre_post_processors
from lerobot.policies.groot.configuration_groot import GrootConfig
from stock_checkpoints import features, groot_backbone, tiny_pi
from transformers.initialization import no_init_weights


class Stock:
    def __init__(self, folder, tiny=True, bf16=False, device="cpu"):
        folder = Path(folder)
        stated = json.loads((folder / "config.json").read_text())
        self.is_groot = stated.get("type") not in ("pi0", "pi05", "smolvla")
        self.is_smolvla = stated.get("type") == "smolvla"
        config = (
            PreTrainedConfig.from_pretrained(folder) if "type" in stated else _native_config(folder)
        )
        self.device = config.device = device
        if self.is_groot:
            config.use_bf16 = bf16
            config.n_action_steps = config.chunk_size  # or it cuts the chunk short
            patches = groot_backbone(config.base_model_path)
        elif self.is_smolvla:
            config.load_vlm_weights = False  # the checkpoint's own weights replace them anyway
            patches = contextlib.nullcontext()
        else:
            config.dtype = torch.bfloat16 if bf16 else torch.float32
            patches = tiny_pi() if tiny else contextlib.nullcontext()
        with patches:
            cls = get_policy_class(config.type)
            # Building pi's random weights on a CPU, only to replace them, takes minutes.
            with (
                no_init_weights(),
                contextlib.nullcontext() if self.is_groot else torch.device(device),
            ):
                is_lerobot = "type" in stated
                self.policy = (
                    cls.from_pretrained(folder, config=config) if is_lerobot else cls(config)
                )
            self.before, self.after = make_pre_post_processors(
                config,
                pretrained_path=str(folder),
                preprocessor_overrides={"device_processor": {"device": device}},
            )
        self.policy.to(device)
        if self.is_smolvla and bf16:  # as `load_vlm_weights` leaves it; the expert is bf16 already
            self.policy.model.vlm_with_expert.vlm.bfloat16()
        elif self.is_smolvla:
            self.policy.float()

    def compile(self, mode):
        """Compile as lerobot's `compile_model` does, or for GR00T as NVIDIA's benchmark does."""
        if self.is_groot:
            owner, name = self.policy._groot_model.action_head.model, "forward"
        else:
            torch.set_float32_matmul_precision("high")
            owner, name = self.policy.model, "sample_actions"
        setattr(owner, name, torch.compile(getattr(owner, name), mode=mode))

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
        if self.is_groot:  # it does not take N as an argument
            self.policy._groot_model.action_head.num_inference_timesteps = N
            chunk = self.policy.predict_action_chunk(batch, noise=draw)
        elif self.is_smolvla:  # nor does this
            self.policy.config.num_steps = N
            chunk = self.policy.predict_action_chunk(batch, noise=draw)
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

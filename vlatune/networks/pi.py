"""The one forward pass of pi0 and pi0.5. Shapes are static, and are named as in gemma.py."""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.checkpoints.weights import Weights
from vlatune.errors import InputError
from vlatune.networks.gemma import GemmaExpert, GemmaPrefix, norm_scale
from vlatune.networks.parts import Loader, Sizes, VlaNetwork, frozen, linear_from, precision

PALIGEMMA = "paligemma_with_expert.paligemma"
LANGUAGE = f"{PALIGEMMA}.model.language_model"
VISION = f"{PALIGEMMA}.model.vision_tower"
EXPERT = "paligemma_with_expert.gemma_expert.model"
VISION_HEADS = 16  # the one size that no tensor's shape gives


def is_pi05(weights: Weights) -> bool:
    """pi0.5 steers its expert's norms by the time; pi0's are plain."""
    return any(name.startswith(EXPERT) and ".dense." in name for name in weights.names)


class PiContext(NamedTuple):
    keys: Tensor  # [B, depth, P, d]
    values: Tensor
    cos: Tensor  # [B, 1, S, d / 2]
    sin: Tensor
    hidden: Tensor  # [B, 1, S·h, P + S]
    state_token: Tensor  # [B, 1, 1, width]; pi0.5 reads none


class PiNetwork(VlaNetwork):
    def __init__(self, loader: Loader, horizon: int, periods: tuple[float, float]) -> None:
        super().__init__()
        weights, exact = loader.weights, loader.exact
        self.horizon, self.periods, self.dtype = horizon, periods, loader.dtype
        self.adaptive = is_pi05(weights)

        words = weights.tied(f"{LANGUAGE}.embed_tokens.weight", f"{PALIGEMMA}.lm_head.weight")
        self.words = loader.table(words, weights.shape(words)[-1])  # the largest, so the first
        self.prefix = GemmaPrefix(loader, LANGUAGE)
        if (depth := weights.count(f"{EXPERT}.layers")) != self.prefix.depth:
            raise InputError(
                f"{weights.source} has {self.prefix.depth} language layers and {depth} expert "
                "layers, which must agree. The checkpoint is incomplete."
            )
        # Upstream keeps the vision tower in float32, and bf16 there costs more accuracy than
        # upstream loses. float16 is as fast with three more bits, and its range is enough.
        self.vision_dtype = torch.float16 if loader.dtype == torch.bfloat16 else loader.dtype
        seeing = dataclasses.replace(loader, dtype=self.vision_dtype)
        self.vision = _siglip(seeing)
        self.projector = seeing.linear(
            f"{PALIGEMMA}.model.multi_modal_projector.linear",
            *(self.vision.config.hidden_size, self.prefix.width),
        )

        width, self.action_dim = weights.shape("action_in_proj.weight")
        self.expert = GemmaExpert(loader, EXPERT, width, self.prefix)
        self.action_in = exact.linear("action_in_proj", self.action_dim, width)
        self.action_out = exact.linear("action_out_proj", width, self.action_dim)
        time = "time_mlp" if "time_mlp_in.weight" in weights else "action_time_mlp"
        self.time_out = exact.linear(f"{time}_out", width, width)
        if self.adaptive:
            self.time_in = exact.linear(f"{time}_in", width, width)
            self.modulators = nn.ModuleList(
                exact.linear(f"{norm}.dense", width, 3 * width) for norm in self.expert.norm_names
            )
        else:
            both = exact.linear(f"{time}_in", 2 * width, width)
            self.action_mix = linear_from(both.weight[:, :width])
            self.time_in = linear_from(both.weight[:, width:], both.bias)
            self.state_in = exact.linear(
                "state_proj", weights.shape("state_proj.weight")[-1], width
            )
            scale = torch.stack(
                [norm_scale(loader, norm, width) for norm in self.expert.norm_names]
            )
            parts = [scale, torch.zeros_like(scale), torch.ones_like(scale)]
            self.modulation = frozen(torch.stack(parts, dim=1))

        self.device, image_size = loader.device, self.vision.config.image_size
        self.sizes = Sizes(horizon, self.action_dim, len(self.words), image_size, self.adaptive)
        last = rf"{LANGUAGE}\.layers\.{self.prefix.depth - 1}\."
        self.skipped = weights.finish(
            rf"lm_head|{LANGUAGE}\.norm|{EXPERT}\.embed_tokens|{last}(mlp|post_att|self_attn\.[qo]_)"
            + "|^state_proj" * self.adaptive
        )

    def encode(self, images: Tensor, tokens: Tensor, real: Tensor, state: Tensor) -> PiContext:
        """`images` [B, cameras, 3, side, side] on a 0–255 scale; `tokens` and `real` [B, L]."""
        with precision(images.device, self.vision_dtype):
            seen = self.vision(images.flatten(0, 1) / 255 * 2 - 1).last_hidden_state
            seen = self.projector(seen).float().reshape(images.shape[0], -1, self.prefix.width)
        with precision(images.device, self.dtype):
            words = F.embedding(tokens, self.words).float() * self.prefix.width**0.5
            real = F.pad(real, (seen.shape[1], 0), value=True)
            keys, values = self.prefix(torch.cat([seen, words], dim=1), real)

        length = self.horizon + (not self.adaptive)
        steps = torch.arange(length, device=real.device)
        cos, sin = self.prefix.rope(real.sum(dim=1)[:, None, None] + steps)
        hidden = F.pad(~real, (0, length))[:, None, None].expand(-1, -1, length, -1)
        if self.adaptive:
            state_token = state.new_zeros(state.shape[0], 1, 1, 1)
        else:
            padded = F.pad(state, (0, self.state_in.in_features - state.shape[1]))
            state_token = self.state_in(padded)[:, None, None]
            state_on_actions = (steps == 0)[:, None] & (steps > 0)
            hidden = hidden | F.pad(state_on_actions, (real.shape[1], 0))
        hidden = hidden.repeat_interleave(self.prefix.heads, dim=2)
        return PiContext(keys, values, cos, sin, hidden, state_token)

    def timing(self, clock: Tensor) -> Tensor:
        """All that depends on t, a float64 on the host: pi0.5's modulation, or pi0's bias."""
        shortest, longest = self.periods
        fractions = torch.linspace(0, 1, self.time_in.in_features // 2, dtype=torch.float64)
        phases = math.tau / (shortest * (longest / shortest) ** fractions) * clock
        embedded = self.time_in(torch.cat([phases.sin(), phases.cos()]).to(self.time_in.weight))
        if not self.adaptive:
            return embedded
        condition = F.silu(self.time_out(F.silu(embedded)))
        modulation = torch.stack([dense(condition).view(3, -1) for dense in self.modulators])
        modulation[:, 0] += 1
        return modulation

    def velocity(self, context: PiContext, x: Tensor, timing: Tensor) -> Tensor:
        """dx/dt at x [B, K, H, action_dim]."""
        tokens = self.action_in(x)
        if not self.adaptive:
            tokens = self.time_out(F.silu(self.action_mix(tokens) + timing))
            tokens = torch.cat([context.state_token.expand(-1, x.shape[1], -1, -1), tokens], dim=2)
        modulation = timing if self.adaptive else self.modulation
        rope = context.cos, context.sin
        with precision(x.device, self.dtype):
            out = self.expert(
                tokens, modulation, context.keys, context.values, rope, context.hidden
            )
        return self.action_out(out[:, :, -self.horizon :])


def _siglip(loader: Loader) -> Any:
    from transformers import SiglipVisionConfig, SiglipVisionModel

    shape, name = loader.weights.shape, f"{VISION}.vision_model"
    width, _, patch, _ = shape(f"{name}.embeddings.patch_embedding.weight")
    patches = shape(f"{name}.embeddings.position_embedding.weight")[0]
    config = SiglipVisionConfig(
        hidden_size=width,
        intermediate_size=shape(f"{name}.encoder.layers.0.mlp.fc1.weight")[0],
        num_hidden_layers=loader.weights.count(f"{name}.encoder.layers"),
        num_attention_heads=VISION_HEADS,
        image_size=math.isqrt(patches) * patch,
        patch_size=patch,
        vision_use_head=False,
        attn_implementation="sdpa",
    )
    with torch.device("meta"):
        tower = SiglipVisionModel(config)
    tower.vision_model.embeddings.position_ids = torch.arange(patches, device=loader.device)[None]
    return loader.fill(tower, VISION)

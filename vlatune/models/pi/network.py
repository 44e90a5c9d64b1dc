"""The one forward pass of pi0 and pi0.5. Shapes are static, and are named as in gemma.py."""

import dataclasses
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from vlatune.errors import InputError
from vlatune.models.checkpoints.weights import Weights
from vlatune.models.pi.gemma import GemmaExpert, GemmaPrefix, norm_scale
from vlatune.models.vla.parts import (
    LayerLoader,
    NetworkSizes,
    VlaNetwork,
    compose_linears,
    frozen_parameter,
    linear_from,
)
from vlatune.models.vla.siglip import Siglip
from vlatune.ops.plain import Mask, Rope

PALIGEMMA = "paligemma_with_expert.paligemma"
LANGUAGE = f"{PALIGEMMA}.model.language_model"
VISION = f"{PALIGEMMA}.model.vision_tower"
EXPERT = "paligemma_with_expert.gemma_expert.model"


def is_pi05(weights: Weights) -> bool:
    """pi0.5 steers its expert's norms by the time; pi0's are plain."""
    return any(name.startswith(EXPERT) and ".dense." in name for name in weights.names)


class PiContext(NamedTuple):
    """What the prefix leaves for the solver's steps."""

    cache: Tensor  # [B, P, 2 · depth, d]
    lengths: Tensor  # [B]: the prefix's tokens, without padding
    cos: Tensor  # [B, 1, S, d / 2]
    sin: Tensor
    state_token: Tensor  # [B, 1, 1, width]; pi0.5 reads none


class PiNetwork(VlaNetwork):
    def __init__(self, loader: LayerLoader, horizon: int, periods: tuple[float, float]) -> None:
        super().__init__()
        weights, exact = loader.weights, loader.exact
        self.horizon, self.periods, self.dtype = horizon, periods, loader.precision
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
        vision_dtype = torch.float16 if loader.dtype == torch.bfloat16 else loader.dtype
        vision_loader = dataclasses.replace(loader, dtype=vision_dtype)
        self.vision = Siglip(vision_loader, VISION)
        self.projector = vision_loader.linear(
            f"{PALIGEMMA}.model.multi_modal_projector.linear", self.vision.width, self.prefix.width
        )

        width, self.action_dim = weights.shape("action_in_proj.weight")
        self.expert = GemmaExpert(loader, EXPERT, width, self.prefix)
        self.action_in = exact.linear("action_in_proj", self.action_dim, width)
        self.action_out = exact.linear("action_out_proj", width, self.action_dim)
        time = "time_mlp" if "time_mlp_in.weight" in weights else "action_time_mlp"
        self.time_out = exact.linear(f"{time}_out", width, width)
        if self.adaptive:
            self.time_in = exact.linear(f"{time}_in", width, width)
            outputs = {f"{norm}.dense": 3 * width for norm in self.expert.norm_names}
            self.modulators = exact.fused(outputs, width)
        else:
            both = exact.linear(f"{time}_in", 2 * width, width)
            self.action_in = compose_linears(self.action_in, linear_from(both.weight[:, :width]))
            self.time_in = linear_from(both.weight[:, width:], both.bias)
            self.state_in = exact.linear(
                "state_proj", weights.shape("state_proj.weight")[-1], width
            )
            scale = torch.stack(
                [norm_scale(loader, norm, width) for norm in self.expert.norm_names]
            )
            parts = [scale, torch.zeros_like(scale), torch.ones_like(scale)]
            self.modulation = frozen_parameter(torch.stack(parts, dim=1))

        self.device = loader.device
        image_size = self.vision.image_size
        self.sizes = NetworkSizes(
            horizon, self.action_dim, len(self.words), image_size, self.adaptive
        )
        last = rf"{LANGUAGE}\.layers\.{self.prefix.depth - 1}\."
        unused = ["lm_head", rf"{LANGUAGE}\.norm", rf"{EXPERT}\.embed_tokens"]
        unused.append(rf"{last}(mlp|post_att|self_attn\.[qo]_)")
        if self.adaptive:
            unused.append("^state_proj")
        self.skipped = weights.finish("|".join(unused))

    def see(self, pixels: Tensor) -> Tensor:
        """From views [B, cameras, 3, side, side] on a 0–255 scale to tokens [B, count, width]."""
        features = self.vision(self.ops, pixels.flatten(0, 1) / 255 * 2 - 1)
        return self.projector(features).float().reshape(pixels.shape[0], -1, self.prefix.width)

    def encode(self, images: Tensor, tokens: Tensor, real: Tensor, state: Tensor) -> PiContext:
        """Run the language model once, and return its KV cache.

        `images` are the tokens that `see` gave. The text's `tokens` are [B, L], padded on the
        right, and `real` [B, L] is false for that padding.
        """
        text_tokens = F.embedding(tokens, self.words).float() * self.prefix.width**0.5
        lengths = real.sum(dim=1) + images.shape[1]
        cache = self.prefix(self.ops, torch.cat([images, text_tokens], dim=1), lengths)

        suffix = torch.arange(self.horizon + (not self.adaptive), device=real.device)
        rope = self.prefix.rope(lengths[:, None, None] + suffix)
        if self.adaptive:
            state_token = state.new_zeros(state.shape[0], 1, 1, 1)
        else:
            padded = F.pad(state, (0, self.state_in.in_features - state.shape[1]))
            state_token = self.state_in(padded)[:, None, None]
        return PiContext(cache, lengths, rope.cos, rope.sin, state_token)

    def timing(self, clock: Tensor) -> Tensor:
        """All that depends on t, a float64 on the host: pi0.5's modulation, or pi0's bias."""
        shortest, longest = self.periods
        fractions = torch.linspace(0, 1, self.time_in.in_features // 2, dtype=torch.float64)
        phases = math.tau / (shortest * (longest / shortest) ** fractions) * clock
        waves = torch.cat([phases.sin(), phases.cos()]).float()
        embedded = self.time_in(waves.to(self.device, non_blocking=True))
        if not self.adaptive:
            return embedded
        condition = F.silu(self.time_out(F.silu(embedded)))
        modulation = self.modulators(condition).view(len(self.expert.norm_names), 3, -1)
        modulation[:, 0] += 1
        return modulation

    def velocity(self, context: PiContext, x: Tensor, timing: Tensor) -> Tensor:
        """dx/dt at x [B, K, H, action_dim]."""
        tokens = self.ops.linear(x, self.action_in)
        mask: Mask = "all"
        modulation = timing
        if not self.adaptive:
            tokens = self.ops.linear(F.silu(tokens + timing), self.time_out)
            tokens = torch.cat([context.state_token.expand(-1, x.shape[1], -1, -1), tokens], dim=2)
            mask = "first alone"  # the state's token sees no action
            modulation = self.modulation
        rope = Rope(context.cos, context.sin)
        out = self.expert(self.ops, tokens, modulation, context.cache, context.lengths, rope, mask)
        return self.ops.linear(out, self.action_out)[:, :, -self.horizon :]

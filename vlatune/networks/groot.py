"""The one forward pass of GR00T N1.7. Shapes are static, and are named as in qwen.py."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.errors import InputError
from vlatune.networks.dit import DitBlock
from vlatune.networks.parts import Loader, Sizes, VlaNetwork, frozen, linear_from, precision
from vlatune.networks.qwen import PatchGrid, QwenBackbone

HEAD, DIT = "action_head", "action_head.model"
TIME_CHANNELS = 256


@dataclass(frozen=True)
class GrootShape:
    """What the tensors do not say."""

    backbone: Any  # a Qwen3VLConfig
    language_layers: int
    embodiment: int
    horizon: int  # of the noise; fewer rows may be valid actions
    dit_heads: int
    dit_norm_eps: float
    mixer_heads: int | None  # None where there is no self-attention after the backbone
    text_every: int  # one in this many cross-attention blocks reads the text, the rest the images
    time_buckets: int
    has_norm: bool
    has_positions: bool


class GrootLayout(NamedTuple):
    """What all rows share."""

    grid: PatchGrid
    positions: Tensor  # [3, 1, L]
    image_at: Tensor  # [I]
    text_at: Tensor  # [L − I]


class GrootContext(NamedTuple):
    memories: tuple[Tensor, ...]  # the keys and values of each cross-attention block
    real_text: Tensor  # [B, L − I]
    state_token: Tensor  # [B, 1, 1, width]


class GrootTiming(NamedTuple):
    action_bias: Tensor  # [width]
    modulation: Tensor  # [blocks + 1, 2, width]: scale and shift


class GrootNetwork(VlaNetwork):
    def __init__(self, loader: Loader, shape: GrootShape) -> None:
        super().__init__()
        weights, exact = loader.weights, loader.exact
        self.shape, self.horizon, self.dtype = shape, shape.horizon, loader.dtype
        self.backbone = QwenBackbone(loader, shape.backbone, shape.language_layers)
        memory = self.backbone.width

        def norm(name: str) -> nn.Module:
            return loader.fill(nn.LayerNorm(memory, device="meta"), name)

        self.memory_norm = norm(f"{HEAD}.vlln") if shape.has_norm else nn.Identity()
        mixer = f"{HEAD}.vl_self_attention.transformer_blocks"
        mixers = [f"{mixer}.{i}" for i in range(weights.count(mixer) if shape.mixer_heads else 0)]
        self.mixers = nn.ModuleList(
            DitBlock(loader, n, memory, shape.mixer_heads or 1) for n in mixers
        )
        self.mixer_norms = nn.ModuleList(norm(f"{n}.norm{i}") for n in mixers for i in (1, 3))

        def own(name: str) -> nn.Linear:
            """This embodiment's slice of a layer that holds one for each."""
            count, inputs, outputs = weights.shape(f"{HEAD}.{name}.W")
            if not 0 <= shape.embodiment < count:
                raise InputError(
                    f"{weights.source} has no weights for embodiment {shape.embodiment}."
                )
            weight = weights.read(f"{HEAD}.{name}.W", count, inputs, outputs)[shape.embodiment].T
            bias = weights.read(f"{HEAD}.{name}.b", count, outputs)[shape.embodiment]
            return linear_from(
                *(t.to(loader.device, torch.float32, copy=True) for t in (weight, bias))
            )

        def own_mlp(name: str) -> nn.Sequential:
            return nn.Sequential(own(f"{name}.layer1"), nn.ReLU(), own(f"{name}.layer2"))

        self.state_in, self.action_out = own_mlp("state_encoder"), own_mlp("action_decoder")
        self.state_dim = weights.shape(f"{HEAD}.state_encoder.layer1.W")[1]
        self.action_in, both = own("action_encoder.W1"), own("action_encoder.W2")
        width, self.action_dim = self.action_in.weight.shape
        self.action_mix = linear_from(both.weight[:, :width])
        self.action_time = linear_from(both.weight[:, width:], both.bias)
        self.action_last = own("action_encoder.W3")
        places = torch.zeros(shape.horizon, width, device=loader.device)
        if shape.has_positions:
            name = f"{HEAD}.position_embedding.weight"
            places = exact.tensor(name, weights.shape(name)[0], width)[: shape.horizon].clone()
        self.places = frozen(places)

        count = weights.count(f"{DIT}.transformer_blocks")
        blocks = [f"{DIT}.transformer_blocks.{index}" for index in range(count)]
        self.blocks = nn.ModuleList(
            DitBlock(loader, name, width, shape.dit_heads, None if index % 2 else memory)
            for index, name in enumerate(blocks)
        )
        clock = f"{DIT}.timestep_encoder.timestep_embedder"
        self.clock = nn.Sequential(
            *(exact.linear(f"{clock}.linear_1", TIME_CHANNELS, width), nn.SiLU()),
            *(exact.linear(f"{clock}.linear_2", width, width), nn.SiLU()),
        )
        modulators = [*(f"{name}.norm1.linear" for name in blocks), f"{DIT}.proj_out_1"]
        self.modulators = nn.ModuleList(exact.linear(name, width, 2 * width) for name in modulators)
        outputs = weights.shape(f"{HEAD}.action_decoder.layer1.W")[1]
        self.project_out = exact.linear(f"{DIT}.proj_out_2", width, outputs)
        self.skipped, self.device = weights.finish(self.backbone.unused), loader.device
        vision = shape.backbone.vision_config
        self.sizes = Sizes(
            *(shape.horizon, self.action_dim, len(self.backbone.words)),
            patch=vision.patch_size,
            merge=vision.spatial_merge_size,
            vision_heads=vision.num_heads,
            image_token=shape.backbone.image_token_id,
            time_buckets=shape.time_buckets,
        )

    @property
    def patch_table(self) -> Tensor:
        return self.backbone.tower.pos_embed.weight

    def encode(
        self, patches: Tensor, tokens: Tensor, real: Tensor, state: Tensor, layout: GrootLayout
    ) -> GrootContext:
        with precision(patches.device, self.dtype):
            x = self.backbone(patches, layout.grid, tokens, layout.positions, layout.image_at)
            x = self.memory_norm(x)
            block: DitBlock
            for index, block in enumerate(self.mixers):  # type: ignore[assignment]
                # Upstream has no mask here, so its rows change with their batch's longest prompt.
                x = x + block.attend_self(self.mixer_norms[2 * index](x), real)
                x = x + block.mlp(self.mixer_norms[2 * index + 1](x))
            words, images = x[:, layout.text_at], x[:, layout.image_at]
            memories = tuple(
                block.remember(words if self._reads_text(index) else images)  # type: ignore[operator]
                for index, block in enumerate(self.blocks)
                if index % 2 == 0
            )
        state_token = self.state_in(F.pad(state, (0, self.state_dim - state.shape[1])))
        return GrootContext(memories, real[:, layout.text_at], state_token[:, None, None])

    def timing(self, clock: Tensor) -> GrootTiming:
        """All that depends on the time alone, given as its bucket, on the host."""
        device, half = self.places.device, self.places.shape[1] // 2
        phases = clock * (-torch.arange(half) * (torch.tensor(1e4).log() / half)).exp()
        action_bias = self.action_time(torch.cat([phases.sin(), phases.cos()]).to(device))
        half = TIME_CHANNELS // 2
        phases = clock * (-math.log(1e4) * torch.arange(half) / (half - 1)).exp()
        condition = self.clock(torch.cat([phases.cos(), phases.sin()]).to(device))
        *inner, last = (dense(condition).view(2, -1) for dense in self.modulators)
        modulation = torch.stack([*inner, last.flip(0)])  # the last layer has its shift first
        modulation[:, 0] += 1
        return GrootTiming(action_bias, modulation)

    def velocity(self, context: GrootContext, x: Tensor, timing: GrootTiming) -> Tensor:
        """dx/dt at x [B, K, horizon, action_dim], with t running from 1 to 0."""
        mixed = F.silu(self.action_mix(self.action_in(x)) + timing.action_bias)
        state = context.state_token.expand(-1, x.shape[1], -1, -1)
        tokens = torch.cat([state, self.action_last(mixed) + self.places], dim=2)
        width = tokens.shape[-1:]
        with precision(x.device, self.dtype):
            block: DitBlock
            for index, block in enumerate(self.blocks):  # type: ignore[assignment]
                scale, shift = timing.modulation[index].unbind()
                normed = F.layer_norm(tokens, width, scale, shift)
                if index % 2:
                    attended = block.attend_self(normed.flatten(0, 1))
                else:  # all samples of an observation query its one memory
                    real = context.real_text if self._reads_text(index) else None
                    attended = block.attend_memory(
                        normed.flatten(1, 2), context.memories[index // 2], real
                    )
                tokens = tokens + attended.view_as(tokens)
                tokens = tokens + block.mlp(
                    F.layer_norm(tokens, width, eps=self.shape.dit_norm_eps)
                )
        scale, shift = timing.modulation[-1].unbind()
        out = F.layer_norm(tokens[:, :, 1:], width, scale, shift, eps=1e-6)
        return -self.action_out(self.project_out(out))

    def _reads_text(self, block: int) -> bool:
        return block % (2 * self.shape.text_every) == 0

"""The one forward pass of GR00T N1.7. Shapes are static, and are named as in qwen.py."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.errors import InputError
from vlatune.models.groot import dit
from vlatune.models.groot.qwen import PatchGrid, QwenBackbone
from vlatune.models.vla.layers import EncoderLayer
from vlatune.models.vla.parts import (
    LayerLoader,
    NetworkSizes,
    VlaNetwork,
    compose_linears,
    frozen_parameter,
    linear_from,
)
from vlatune.ops.plain import KeyValues, Norm, normalize

HEAD, DIT = "action_head", "action_head.model"
TIME_CHANNELS = 256
MIXER_NORM_EPS = 1e-5
OUTPUT_NORM_EPS = 1e-6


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
    """What the prefix leaves for the solver's steps.

    A cache holds the keys and then the values of each cross-attention block that reads it.
    """

    text_cache: Tensor  # [B, L − I, 2 · blocks · width]
    image_cache: Tensor  # [B, I, 2 · blocks · width]
    text_lengths: Tensor  # [B], without padding
    state_token: Tensor  # [B, 1, 1, width]


class GrootTiming(NamedTuple):
    action_bias: Tensor  # [width]
    modulation: Tensor  # [blocks + 1, 2, width]: scale and shift


class GrootNetwork(VlaNetwork):
    def __init__(self, loader: LayerLoader, shape: GrootShape) -> None:
        super().__init__()
        weights, exact = loader.weights, loader.exact
        self.shape, self.horizon, self.dtype = shape, shape.horizon, loader.precision
        self.backbone = QwenBackbone(loader, shape.backbone, shape.language_layers)
        memory = self.backbone.width

        self.memory_norm = None
        if shape.has_norm:
            self.memory_norm = loader.layer_norm(f"{HEAD}.vlln", memory, MIXER_NORM_EPS)
        self.mixers = nn.ModuleList()
        if shape.mixer_heads:
            mixer = f"{HEAD}.vl_self_attention.transformer_blocks"
            self.mixers.extend(
                EncoderLayer(loader, f"{mixer}.{i}", dit.NAMES, shape.mixer_heads, MIXER_NORM_EPS)
                for i in range(weights.count(mixer))
            )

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

        state_layers = own("state_encoder.layer1"), nn.ReLU(), own("state_encoder.layer2")
        self.state_in = nn.Sequential(*state_layers)
        self.state_dim = weights.shape(f"{HEAD}.state_encoder.layer1.W")[1]
        action_in = own("action_encoder.W1")
        both = own("action_encoder.W2")
        width, self.action_dim = action_in.weight.shape
        self.action_in = compose_linears(action_in, linear_from(both.weight[:, :width]))
        self.action_time = linear_from(both.weight[:, width:], both.bias)
        self.action_last = own("action_encoder.W3")
        places = torch.zeros(shape.horizon, width, device=loader.device)
        if shape.has_positions:
            name = f"{HEAD}.position_embedding.weight"
            places = exact.tensor(name, weights.shape(name)[0], width)[: shape.horizon].clone()
        self.places = frozen_parameter(places)

        count = weights.count(f"{DIT}.transformer_blocks")
        blocks = [f"{DIT}.transformer_blocks.{index}" for index in range(count)]
        self.blocks = nn.ModuleList(
            dit.DitBlock(loader, name, shape.dit_heads, shape.dit_norm_eps, index % 2 == 0)
            for index, name in enumerate(blocks)
        )
        self.text_blocks = list(range(0, count, 2 * shape.text_every))
        self.image_blocks = [index for index in range(0, count, 2) if index not in self.text_blocks]

        def keys_and_values(readers: list[int]) -> nn.Linear:
            names = [f"{blocks[index]}.{part}" for index in readers for part in dit.NAMES.qkv[1:]]
            return loader.fused(dict.fromkeys(names, width), memory)

        self.text_kv = keys_and_values(self.text_blocks)
        self.image_kv = keys_and_values(self.image_blocks)
        clock = f"{DIT}.timestep_encoder.timestep_embedder"
        self.clock = nn.Sequential(
            *(exact.linear(f"{clock}.linear_1", TIME_CHANNELS, width), nn.SiLU()),
            *(exact.linear(f"{clock}.linear_2", width, width), nn.SiLU()),
        )
        modulators = [*(f"{name}.norm1.linear" for name in blocks), f"{DIT}.proj_out_1"]
        self.modulators = exact.fused(dict.fromkeys(modulators, 2 * width), width)
        outputs = weights.shape(f"{HEAD}.action_decoder.layer1.W")[1]
        project_out = exact.linear(f"{DIT}.proj_out_2", width, outputs)
        self.decoder_in = compose_linears(project_out, own("action_decoder.layer1"))
        self.decoder_out = own("action_decoder.layer2")
        self.skipped, self.device = weights.finish(self.backbone.unused), loader.device
        vision = shape.backbone.vision_config
        self.sizes = NetworkSizes(
            *(shape.horizon, self.action_dim, len(self.backbone.words)),
            patch=vision.patch_size,
            merge=vision.spatial_merge_size,
            vision_heads=vision.num_heads,
            image_token=shape.backbone.image_token_id,
            time_buckets=shape.time_buckets,
        )

    @property
    def patch_table(self) -> Tensor:
        return self.backbone.vision.patch_table

    def encode(
        self, patches: Tensor, tokens: Tensor, real: Tensor, state: Tensor, layout: GrootLayout
    ) -> GrootContext:
        """Run the backbone once, and return what the cross-attention blocks read of it."""
        ops = self.ops
        x = self.backbone(ops, patches, layout.grid, tokens, layout.positions, layout.image_at)
        if self.memory_norm is not None:
            x = normalize(x, self.memory_norm)
        # Upstream has no mask here, so its rows change with their batch's longest prompt.
        lengths = real.sum(dim=1)
        update = None
        for mixer in self.mixers:
            x, update = mixer(ops, x, update, lengths=lengths)
        x = ops.add(x, update).to(self.text_kv.weight.dtype)
        state_token = self.state_in(F.pad(state, (0, self.state_dim - state.shape[1])))
        return GrootContext(
            text_cache=self.text_kv(x.index_select(1, layout.text_at)),
            image_cache=self.image_kv(x.index_select(1, layout.image_at)),
            text_lengths=lengths - layout.image_at.shape[0],
            state_token=state_token[:, None, None],
        )

    def timing(self, clock: Tensor) -> GrootTiming:
        """All that depends on the time alone, given as its bucket, on the host."""
        device, half = self.places.device, self.places.shape[1] // 2
        phases = clock * (-torch.arange(half) * (torch.tensor(1e4).log() / half)).exp()
        waves = torch.cat([phases.sin(), phases.cos()])
        action_bias = self.action_time(waves.to(device, non_blocking=True))
        half = TIME_CHANNELS // 2
        phases = clock * (-math.log(1e4) * torch.arange(half) / (half - 1)).exp()
        waves = torch.cat([phases.cos(), phases.sin()])
        condition = self.clock(waves.to(device, non_blocking=True))
        stored = self.modulators(condition).view(-1, 2, self.places.shape[1])
        modulation = torch.cat([stored[:-1], stored[-1:].flip(1)])  # the last has its shift first
        modulation[:, 0] += 1
        return GrootTiming(action_bias, modulation)

    def velocity(self, context: GrootContext, x: Tensor, timing: GrootTiming) -> Tensor:
        """dx/dt at x [B, K, horizon, action_dim], with t running from 1 to 0."""
        ops = self.ops
        mixed = F.silu(ops.linear(x, self.action_in) + timing.action_bias)
        state = context.state_token.expand(-1, x.shape[1], -1, -1)
        tokens = torch.cat([state, ops.linear(mixed, self.action_last) + self.places], dim=2)
        caches = self._by_block(context.text_cache, self.text_blocks, context.text_lengths)
        caches |= self._by_block(context.image_cache, self.image_blocks, None)
        update = None
        for index, block in enumerate(self.blocks):
            modulation = timing.modulation[index]
            tokens, update = block(ops, tokens, update, modulation, caches.get(index))
        scale, shift = timing.modulation[-1].unbind()
        norm = Norm(scale, shift, OUTPUT_NORM_EPS, centered=True)
        _, out = ops.add_and_norm(tokens, update, norm, torch.float32)
        hidden = F.relu(ops.linear(out, self.decoder_in))
        return -ops.linear(hidden, self.decoder_out)[:, :, 1:]

    def _by_block(
        self, cache: Tensor, readers: list[int], lengths: Tensor | None
    ) -> dict[int, KeyValues]:
        heads = self.shape.dit_heads
        head_size = self.places.shape[1] // heads
        parts = cache.unflatten(2, (2 * len(readers), heads, head_size)).unbind(2)
        return {
            block: KeyValues(parts[2 * place], parts[2 * place + 1], lengths)
            for place, block in enumerate(readers)
        }

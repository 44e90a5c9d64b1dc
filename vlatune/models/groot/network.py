"""The forward pass of GR00T N1.7.

Shapes: B observations, K samples of each, and L tokens per row, of which I are image tokens.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.errors import InputError
from vlatune.models.groot import dit
from vlatune.models.groot.qwen import PatchGrid, QwenBackbone
from vlatune.models.groot.sizes import GrootSizes
from vlatune.models.vla.layers import EncoderLayer
from vlatune.models.vla.network import EagerNetwork
from vlatune.models.vla.parts import LayerLoader, compose_linears, frozen_parameter, linear_from
from vlatune.ops.plain import KeyValues, Norm, normalize

# The prefixes of tensor names in a checkpoint. The DiT is the diffusion transformer.
HEAD = "action_head"
DIT = "action_head.model"
TIME_CHANNELS = 256
MIXER_NORM_EPS = 1e-5
OUTPUT_NORM_EPS = 1e-6


@dataclass(frozen=True)
class GrootShape:
    """The parts of the architecture that cannot be read from the tensors' shapes."""

    backbone: Any  # a Qwen3VLConfig
    language_layers: int
    embodiment: int  # the robot's index in the layers that have weights for each robot
    horizon: int  # of the noise; fewer rows may be valid actions
    dit_heads: int
    dit_norm_eps: float
    mixer_heads: int | None  # of the self-attention layers after the backbone; None if it has none
    text_every: int  # one in this many cross-attention blocks reads the text, the rest the images
    time_buckets: int
    has_norm: bool  # on the backbone's output
    has_positions: bool  # a learned position embedding for the action tokens


class GrootLayout(NamedTuple):
    """Where the images and the text lie in every row. The field names are ONNX input names."""

    grid: PatchGrid
    positions: Tensor  # for the rotary embedding, [3, 1, L]
    image_at: Tensor  # the indices of the image tokens, [I]
    text_at: Tensor  # the indices of the others, [L − I]


class GrootContext(NamedTuple):
    """What the prefix leaves for the solver's steps. The field names are ONNX input names.

    A cache holds the keys and then the values of each cross-attention block that reads it.
    """

    text_cache: Tensor  # [B, L − I, 2 · blocks · width]
    image_cache: Tensor  # [B, I, 2 · blocks · width]
    text_lengths: Tensor  # [B], without padding
    state_token: Tensor  # [B, 1, 1, width]


class GrootTimeEmbedding(NamedTuple):
    """Everything that depends on the time alone. The field names are ONNX input names."""

    action_bias: Tensor  # [width]
    modulation: Tensor  # [blocks + 1, 2, width]: a scale and a shift for each norm


class GrootNetwork(EagerNetwork):
    """A Qwen3-VL backbone, and a DiT whose even blocks attend to the backbone's output."""

    def __init__(self, loader: LayerLoader, shape: GrootShape) -> None:
        super().__init__()
        self.shape = shape
        self.device = loader.device
        self.dtype = loader.precision
        self._load_backbone(loader)
        self._load_state_and_action_encoders(loader)
        self._load_dit(loader)
        self.skipped_tensors = loader.weights.check_all_read(self.backbone.unused_pattern)
        vision = shape.backbone.vision_config
        self.sizes = GrootSizes(
            horizon=shape.horizon,
            action_dim=self.action_dim,
            vocabulary_size=len(self.backbone.embed_tokens),
            patch=vision.patch_size,
            merge=vision.spatial_merge_size,
            vision_heads=vision.num_heads,
            image_token=shape.backbone.image_token_id,
            time_buckets=shape.time_buckets,
        )

    @property
    def patch_table(self) -> Tensor:
        """The vision tower's learned position embedding, [side², width]."""
        return self.backbone.vision.patch_table

    def encode_prefix(
        self,
        patches: Tensor,
        tokens: Tensor,
        attention_mask: Tensor,
        state: Tensor,
        layout: GrootLayout,
    ) -> GrootContext:
        """Run the backbone once, and return the keys and values that the DiT attends to."""
        ops = self.ops
        x = self.backbone(ops, patches, layout.grid, tokens, layout.positions, layout.image_at)
        if self.backbone_norm is not None:
            x = normalize(x, self.backbone_norm)
        # Upstream has no mask here, so its rows change with their batch's longest prompt.
        lengths = attention_mask.sum(dim=1)
        update = None  # each layer leaves its last residual for the next one to add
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

    def embed_time(self, time: Tensor) -> GrootTimeEmbedding:
        """Embed `time`, the number of a time bucket on the host, for the actions and the norms."""
        device = self.action_positions.device
        half = self.width // 2
        phases = time * (-torch.arange(half) * (torch.tensor(1e4).log() / half)).exp()
        sinusoids = torch.cat([phases.sin(), phases.cos()])
        action_bias = self.action_time(sinusoids.to(device, non_blocking=True))

        half = TIME_CHANNELS // 2
        phases = time * (-math.log(1e4) * torch.arange(half) / (half - 1)).exp()
        sinusoids = torch.cat([phases.cos(), phases.sin()])
        condition = self.time_mlp(sinusoids.to(device, non_blocking=True))
        pairs = self.modulators(condition).view(-1, 2, self.width)
        modulation = torch.cat([pairs[:-1], pairs[-1:].flip(1)])  # the last has its shift first
        modulation[:, 0] += 1  # the checkpoint gives each scale as an offset from 1
        return GrootTimeEmbedding(action_bias, modulation)

    def velocity(
        self, prefix: GrootContext, x: Tensor, time_embedding: GrootTimeEmbedding
    ) -> Tensor:
        """Run the DiT, and return dx/dt at x [B, K, horizon, action_dim]."""
        ops = self.ops
        actions = F.silu(ops.linear(x, self.action_in) + time_embedding.action_bias)
        state_token = prefix.state_token.expand(-1, x.shape[1], -1, -1)
        action_tokens = ops.linear(actions, self.action_last) + self.action_positions
        tokens = torch.cat([state_token, action_tokens], dim=2)

        caches = self._split_cache(prefix.text_cache, self.text_blocks, prefix.text_lengths)
        caches |= self._split_cache(prefix.image_cache, self.image_blocks, None)
        update = None
        for index, block in enumerate(self.blocks):
            modulation = time_embedding.modulation[index]
            tokens, update = block(ops, tokens, update, modulation, caches.get(index))

        scale, shift = time_embedding.modulation[-1].unbind()
        norm = Norm(scale, shift, OUTPUT_NORM_EPS, centered=True)
        _, out = ops.add_and_norm(tokens, update, norm, torch.float32)
        out = F.relu(ops.linear(out, self.decoder_in))
        # The state token is dropped. The sign flips because GR00T's own time runs from 0 to 1.
        return -ops.linear(out, self.decoder_out)[:, :, 1:]

    def _split_cache(
        self, cache: Tensor, blocks: list[int], lengths: Tensor | None
    ) -> dict[int, KeyValues]:
        """Return the keys and values in `cache` for each of the blocks that read it."""
        heads = self.shape.dit_heads
        parts = cache.unflatten(2, (2 * len(blocks), heads, self.width // heads)).unbind(2)
        return {
            block: KeyValues(parts[2 * order], parts[2 * order + 1], lengths)
            for order, block in enumerate(blocks)
        }

    def _load_backbone(self, loader: LayerLoader) -> None:
        """Load the backbone, and any norm and self-attention layers (the mixers) that follow it."""
        shape = self.shape
        self.backbone = QwenBackbone(loader, shape.backbone, shape.language_layers)
        self.backbone_norm = None
        if shape.has_norm:
            width = self.backbone.width
            self.backbone_norm = loader.layer_norm(f"{HEAD}.vlln", width, MIXER_NORM_EPS)
        self.mixers = nn.ModuleList()
        if shape.mixer_heads:
            stack = f"{HEAD}.vl_self_attention.transformer_blocks"
            for index in range(loader.weights.count(stack)):
                name = f"{stack}.{index}"
                self.mixers.append(
                    EncoderLayer(loader, name, dit.NAMES, shape.mixer_heads, MIXER_NORM_EPS)
                )

    def _load_state_and_action_encoders(self, loader: LayerLoader) -> None:
        weights = loader.weights
        self.state_in = nn.Sequential(
            self._embodiment_layer(loader, "state_encoder.layer1"),
            nn.ReLU(),
            self._embodiment_layer(loader, "state_encoder.layer2"),
        )
        self.state_dim = weights.shape(f"{HEAD}.state_encoder.layer1.W")[1]

        # W2 acts on the action and the time side by side. Split in two, its time half can be
        # cached, and its action half folds into W1.
        action_in = self._embodiment_layer(loader, "action_encoder.W1")
        action_and_time = self._embodiment_layer(loader, "action_encoder.W2")
        width, self.action_dim = action_in.weight.shape
        self.width = width
        self.action_in = compose_linears(action_in, linear_from(action_and_time.weight[:, :width]))
        self.action_time = linear_from(action_and_time.weight[:, width:], action_and_time.bias)
        self.action_last = self._embodiment_layer(loader, "action_encoder.W3")

        positions = torch.zeros(self.shape.horizon, width, device=loader.device)
        if self.shape.has_positions:
            name = f"{HEAD}.position_embedding.weight"
            table = loader.exact.tensor(name, weights.shape(name)[0], width)
            positions = table[: self.shape.horizon].clone()
        self.action_positions = frozen_parameter(positions)

    def _load_dit(self, loader: LayerLoader) -> None:
        """Load the DiT's blocks, its time embedding and the action decoder."""
        shape = self.shape
        width = self.width
        fp32 = loader.exact
        count = loader.weights.count(f"{DIT}.transformer_blocks")
        block_names = [f"{DIT}.transformer_blocks.{index}" for index in range(count)]
        self.blocks = nn.ModuleList(
            dit.DitBlock(loader, name, shape.dit_heads, shape.dit_norm_eps, index % 2 == 0)
            for index, name in enumerate(block_names)
        )
        self.text_blocks = list(range(0, count, 2 * shape.text_every))
        self.image_blocks = [index for index in range(0, count, 2) if index not in self.text_blocks]

        def key_value_layer(blocks: list[int]) -> nn.Linear:
            """Fuse the key and value projections of these blocks, which run once in the prefix."""
            projections = dit.NAMES.qkv[1:]
            names = [f"{block_names[index]}.{part}" for index in blocks for part in projections]
            return loader.fused(dict.fromkeys(names, width), self.backbone.width)

        self.text_kv = key_value_layer(self.text_blocks)
        self.image_kv = key_value_layer(self.image_blocks)

        embedder = f"{DIT}.timestep_encoder.timestep_embedder"
        self.time_mlp = nn.Sequential(
            fp32.linear(f"{embedder}.linear_1", TIME_CHANNELS, width),
            nn.SiLU(),
            fp32.linear(f"{embedder}.linear_2", width, width),
            nn.SiLU(),
        )
        modulators = [f"{name}.norm1.linear" for name in block_names] + [f"{DIT}.proj_out_1"]
        self.modulators = fp32.fused(dict.fromkeys(modulators, 2 * width), width)

        decoder_width = loader.weights.shape(f"{HEAD}.action_decoder.layer1.W")[1]
        project_out = fp32.linear(f"{DIT}.proj_out_2", width, decoder_width)
        decoder_in = self._embodiment_layer(loader, "action_decoder.layer1")
        self.decoder_in = compose_linears(project_out, decoder_in)
        self.decoder_out = self._embodiment_layer(loader, "action_decoder.layer2")

    def _embodiment_layer(self, loader: LayerLoader, name: str) -> nn.Linear:
        """Load this robot's slice of a linear layer that has weights for every robot."""
        weights = loader.weights
        embodiment = self.shape.embodiment
        count, inputs, outputs = weights.shape(f"{HEAD}.{name}.W")
        if not 0 <= embodiment < count:
            raise InputError(f"{weights.source} has no weights for embodiment {embodiment}.")
        weight = weights.read(f"{HEAD}.{name}.W", count, inputs, outputs)[embodiment].T
        bias = weights.read(f"{HEAD}.{name}.b", count, outputs)[embodiment]
        return linear_from(
            weight.to(loader.device, torch.float32, copy=True),
            bias.to(loader.device, torch.float32, copy=True),
        )

"""The action head that GR00T N1.5, N1.6 and N1.7 share: everything after the backbone.

The backbone is a vision-language model. It and any vision-language (VL) attention layers after it
form the "prefix", which runs once per observation. The diffusion transformer (DiT) runs at every
solver step, and attends to the prefix's output.

vlatune's flow time t runs from 1 (noise) to 0 (actions). GR00T's own time is 1 − t.

Shapes: B observations, K samples of each, and L tokens per row, of which I are image tokens.
"""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.errors import InputError
from vlatune.flow.solvers import MAX_N
from vlatune.models.groot import dit
from vlatune.models.vla.layers import EncoderLayer
from vlatune.models.vla.network import EagerNetwork
from vlatune.models.vla.parts import LayerLoader, compose_linears, frozen_parameter, linear_from
from vlatune.ops.plain import KeyValues, Norm, normalize

# The prefixes of tensor names in a checkpoint.
HEAD = "action_head"
DIT = "action_head.model"
TIME_CHANNELS = 256
VL_NORM_EPS = 1e-5
OUTPUT_NORM_EPS = 1e-6


@dataclass(frozen=True)
class HeadShape:
    """The action head's settings that only the config files show, and not the tensors' shapes."""

    embodiment: int  # the robot's index in the layers that have weights for each robot
    horizon: int  # actions per chunk of noise; the robot may use only the first few
    dit_heads: int
    dit_norm_eps: float
    vl_attention_heads: int | None  # of the VL attention layers, or None if there are none
    # One in this many cross-attention blocks reads the text, and the rest read the images. With
    # None, as in N1.5, they all read one cache, which holds the images as well as the text.
    text_every: int | None
    time_buckets: int  # the number of levels to which GR00T's time is rounded down
    has_norm: bool  # on the backbone's output
    has_positions: bool  # a learned position embedding for the action tokens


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


def time_bucket(t: float, buckets: int) -> Tensor:
    """Return the bucket of GR00T's own time: 0 at t = 1 (noise), rising to `buckets` at t = 0."""
    # Rounding in 1 − t could land in the bucket below, so the exact fraction is recovered. With N
    # solver steps, each of which may stop halfway, its denominator is at most 2 · N.
    progress = float(Fraction(1 - t).limit_denominator(2 * MAX_N))
    return torch.tensor(float(int(progress * buckets)))


class ActionHeadNetwork(EagerNetwork):
    """A DiT whose even blocks attend to a backbone's output.

    A subclass loads its backbone, calls `_load_action_head`, and defines `encode_prefix`.
    """

    tokens_before_actions = 1  # in the DiT's input: the state's token

    def __init__(self, loader: LayerLoader, shape: HeadShape) -> None:
        super().__init__()
        self.shape = shape
        self.device = loader.device
        self.dtype = loader.precision

    def _refine_backbone_output(self, x: Tensor, attention_mask: Tensor) -> tuple[Tensor, Tensor]:
        """Run the norm and the VL attention layers on the backbone's output [B, L, width].

        Return the result, and each row's length [B] without its padding.
        """
        ops = self.ops
        if self.backbone_norm is not None:
            x = normalize(x, self.backbone_norm)
        # NVIDIA's code attends to the padding here, so an observation's actions depend on the
        # longest prompt in its batch. Masking it gives each the actions that it would get alone.
        lengths = attention_mask.sum(dim=1)
        update = None  # each layer leaves its last residual for the next one to add
        for layer in self.vl_attention_layers:
            x, update = layer(ops, x, update, lengths=lengths)
        return ops.add(x, update).to(self.text_kv.weight.dtype), lengths

    def _embed_state(self, state: Tensor) -> Tensor:
        """Return the token [B, width] of a normalized state [B, D]."""
        return self.state_in(F.pad(state, (0, self.state_dim - state.shape[1])))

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
        # Each block's norm has a (scale, shift), but the final norm has a (shift, scale).
        pairs = self.modulators(condition).view(-1, 2, self.width)
        modulation = torch.cat([pairs[:-1], pairs[-1:].flip(1)])
        modulation[:, 0] += 1  # the checkpoint gives each scale as an offset from 1
        return GrootTimeEmbedding(action_bias, modulation)

    def velocity(self, prefix: Any, x: Tensor, time_embedding: GrootTimeEmbedding) -> Tensor:
        """Run the DiT, and return dx/dt at x [B, K, horizon, action_dim]."""
        ops = self.ops
        actions = F.silu(ops.linear(x, self.action_in) + time_embedding.action_bias)
        state_token = prefix.state_token.expand(-1, x.shape[1], -1, -1)
        action_tokens = ops.linear(actions, self.action_last) + self.action_positions
        tokens = torch.cat([state_token, action_tokens], dim=2)

        caches = self._caches_by_block(prefix)
        update = None
        for index, block in enumerate(self.blocks):
            modulation = time_embedding.modulation[index]
            tokens, update = block(ops, tokens, update, modulation, caches.get(index))

        scale, shift = time_embedding.modulation[-1].unbind()
        norm = Norm(scale, shift, OUTPUT_NORM_EPS, centered=True)
        _, out = ops.add_and_norm(tokens, update, norm, torch.float32)
        out = F.relu(ops.linear(out, self.decoder_in))
        # The network gives the velocity in GR00T's own time, 1 − t, so the sign flips.
        return -ops.linear(out, self.decoder_out)[:, :, self.tokens_before_actions :]

    def _caches_by_block(self, prefix: Any) -> dict[int, KeyValues]:
        """Return the keys and values of every cross-attention block, from a `GrootContext`."""
        caches = self._split_cache(prefix.text_cache, self.text_blocks, prefix.text_lengths)
        return caches | self._split_cache(prefix.image_cache, self.image_blocks, None)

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

    def _load_action_head(self, loader: LayerLoader, backbone_width: int) -> None:
        """Load everything that follows a backbone whose tokens have `backbone_width` numbers."""
        self._load_vl_attention(loader, backbone_width)
        self._load_state_and_action_encoders(loader)
        self._load_dit(loader, backbone_width)

    def _load_vl_attention(self, loader: LayerLoader, width: int) -> None:
        """Load any norm and VL attention layers that follow the backbone."""
        shape = self.shape
        self.backbone_norm = None
        if shape.has_norm:
            self.backbone_norm = loader.layer_norm(f"{HEAD}.vlln", width, VL_NORM_EPS)
        self.vl_attention_layers = nn.ModuleList()
        if shape.vl_attention_heads:
            stack = f"{HEAD}.vl_self_attention.transformer_blocks"
            for index in range(loader.weights.count(stack)):
                name = f"{stack}.{index}"
                self.vl_attention_layers.append(
                    EncoderLayer(loader, name, dit.NAMES, shape.vl_attention_heads, VL_NORM_EPS)
                )

    def _load_state_and_action_encoders(self, loader: LayerLoader) -> None:
        """Load the small float32 layers that turn the state and the noisy actions into tokens."""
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
            table = loader.fp32.tensor(name, weights.shape(name)[0], width)
            positions = table[: self.shape.horizon].clone()
        self.action_positions = frozen_parameter(positions)

    def _load_dit(self, loader: LayerLoader, backbone_width: int) -> None:
        """Load the DiT's blocks, its time embedding and the action decoder."""
        shape = self.shape
        width = self.width
        fp32 = loader.fp32
        count = loader.weights.count(f"{DIT}.transformer_blocks")
        block_names = [f"{DIT}.transformer_blocks.{index}" for index in range(count)]
        self.blocks = nn.ModuleList(
            dit.DitBlock(loader, name, shape.dit_heads, shape.dit_norm_eps, is_cross=index % 2 == 0)
            for index, name in enumerate(block_names)
        )
        self.text_blocks = list(range(0, count, 2 * (shape.text_every or 1)))
        self.image_blocks = [index for index in range(0, count, 2) if index not in self.text_blocks]

        def key_value_layer(blocks: list[int]) -> nn.Linear:
            """Fuse the key and value projections of these blocks, which run once in the prefix."""
            _query, *projections = dit.NAMES.qkv
            names = [f"{block_names[index]}.{part}" for index in blocks for part in projections]
            return loader.fused(dict.fromkeys(names, width), backbone_width)

        self.text_kv = key_value_layer(self.text_blocks)
        if shape.text_every is not None:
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

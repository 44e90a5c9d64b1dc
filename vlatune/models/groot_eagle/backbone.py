"""The parts of Eagle, the vision-language backbone of GR00T N1.5 and N1.6.

Eagle's config is in NVIDIA's source code and not in a checkpoint. So its sizes are read from the
tensors' shapes, and the few that no shape shows are constants here.

Shapes: B observations, and L tokens per row, of which I are image tokens. Layers pass on an
`update`, their last output that is not yet added to the hidden states (see models/vla/layers.py).
"""

import math
import re

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.models.groot.qwen import QwenLayer
from vlatune.models.vla import siglip
from vlatune.models.vla.layers import EncoderLayer, rms_norm, rope_frequencies
from vlatune.models.vla.parts import LayerLoader, frozen_parameter, linear_from, patchify
from vlatune.ops.plain import Heads, PlainOps, Rope

ROPE_THETA = 1e6
LANGUAGE_NORM_EPS = 1e-6
PROJECTOR_NORM_EPS = 1e-5
MERGE = 2  # the side of one of N1.6's image tokens, in patches


class EagleLanguageModel(nn.Module):
    """The first `num_layers` layers of Qwen3, and its final norm.

    `name` is what the names of Eagle's tensors begin with.
    """

    def __init__(self, loader: LayerLoader, name: str, num_layers: int) -> None:
        super().__init__()
        weights = loader.weights
        model = f"{name}.language_model.model"
        (self.width,) = weights.shape(f"{model}.norm.weight")
        embed_name = weights.tied(
            f"{model}.embed_tokens.weight", f"{name}.language_model.lm_head.weight"
        )
        self.embed_tokens = loader.table(embed_name, self.width)

        attention = f"{model}.layers.0.self_attn"
        (head_size,) = weights.shape(f"{attention}.q_norm.weight")
        heads = Heads(
            queries=weights.shape(f"{attention}.q_proj.weight")[0] // head_size,
            keys=weights.shape(f"{attention}.k_proj.weight")[0] // head_size,
            size=head_size,
        )
        self.layers = nn.ModuleList(
            QwenLayer(loader, f"{model}.layers.{index}", self.width, heads, LANGUAGE_NORM_EPS)
            for index in range(num_layers)
        )
        final_scale = loader.fp32.tensor(f"{model}.norm.weight", self.width)
        self.final_norm = rms_norm(final_scale, LANGUAGE_NORM_EPS)
        self.inv_freq = frozen_parameter(rope_frequencies(head_size, ROPE_THETA).to(loader.device))

        # A regular expression for the language model's tensors that GR00T does not need.
        later_layers = weights.layer_names(f"{model}.layers")[num_layers:]
        unused_patterns = [re.escape(f"{layer_name}.") for layer_name in later_layers]
        self.unused_pattern = "|".join(["lm_head", *unused_patterns])

    def forward(
        self,
        ops: PlainOps,
        input_ids: Tensor,  # [B, L], padded on the right, where causal attention never looks
        image_tokens: Tensor,  # [B, I, width]
        image_indices: Tensor,  # [B, I]: where the image tokens go in each row
    ) -> Tensor:
        """Return the hidden states [B, L, width] after the final norm, which N1.7 leaves out."""
        hidden_states = F.embedding(input_ids, self.embed_tokens).float()
        places = image_indices[..., None].expand(-1, -1, self.width)
        hidden_states = hidden_states.scatter(1, places, image_tokens.float())
        positions = torch.arange(input_ids.shape[1], device=input_ids.device)
        rope = Rope.from_angles(positions[:, None] * self.inv_freq)
        update = None
        for layer in self.layers:
            hidden_states, update = layer(ops, hidden_states, update, rope)
        _, normed = ops.add_and_norm(hidden_states, update, self.final_norm, torch.float32)
        return normed


class Siglip2(nn.Module):
    """N1.6's vision tower, which takes images of any size, with its projector to language tokens.

    `tower` and `projector` are the prefixes of their tensors' names.
    """

    def __init__(self, loader: LayerLoader, tower: str, projector: str, token_width: int) -> None:
        super().__init__()
        weights = loader.weights
        embed_name = f"{tower}.embeddings.patch_embedding"
        width, numbers_per_patch = weights.shape(f"{embed_name}.weight")
        self.patch_size = math.isqrt(numbers_per_patch // 3)
        patch_embed = loader.linear(embed_name, numbers_per_patch, width)
        # The checkpoint takes a patch pixel by pixel, and `patchify` gives it channel by channel.
        by_channel = patch_embed.weight.unflatten(1, (-1, 3)).mT.flatten(1)
        self.patch_embed = linear_from(by_channel, patch_embed.bias)
        table_name = f"{tower}.embeddings.position_embedding.weight"
        table = loader.fp32.tensor(table_name, weights.shape(table_name)[0], width)
        self.patch_table = frozen_parameter(table)

        self.layers = nn.ModuleList(
            EncoderLayer(loader, name, siglip.LAYER_NAMES, siglip.NUM_HEADS, siglip.NORM_EPS)
            for name in weights.layer_names(f"{tower}.encoder.layers")
        )
        self.post_layernorm = loader.layer_norm(f"{tower}.post_layernorm", width, siglip.NORM_EPS)

        merged_width = width * MERGE**2
        self.merged_norm = loader.layer_norm(f"{projector}.0", merged_width, PROJECTOR_NORM_EPS)
        self.fc1 = loader.linear(f"{projector}.1", merged_width, token_width)
        self.fc2 = loader.linear(f"{projector}.3", token_width, token_width)

    def forward(self, ops: PlainOps, patches: Tensor, position_embedding: Tensor) -> Tensor:
        """Encode patches [views, patches, 3 · patch²] as tokens [views, patches / 4, token_width].

        The patches of each token are adjacent, as `patchify` leaves them.
        """
        dtype = self.patch_embed.weight.dtype
        hidden_states = self.patch_embed(patches.to(dtype)) + position_embedding
        update = None
        for layer in self.layers:
            hidden_states, update = layer(ops, hidden_states, update)
        _, normed = ops.add_and_norm(hidden_states, update, self.post_layernorm, torch.float32)
        # A token's four patches are interleaved, as `pixel_unshuffle` orders them.
        merged = normed.unflatten(1, (-1, MERGE**2)).mT.flatten(2)
        _, merged = ops.add_and_norm(merged, None, self.merged_norm, dtype)
        return self.fc2(F.gelu(self.fc1(merged)))


def patch_positions(table: Tensor, rows: int, columns: int) -> Tensor:
    """Resize `Siglip2`'s position embedding [side², width] to [rows · columns patches, width]."""
    side = math.isqrt(len(table))
    square = table.T.unflatten(1, (side, side))[None]
    resized = F.interpolate(square, (rows, columns), mode="bilinear", antialias=True)
    return patchify(resized[0], 1, MERGE).contiguous()

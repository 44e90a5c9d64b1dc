"""GR00T's vision-language backbone, Qwen3-VL, up to the last language layer that GR00T reads.

Shapes: B observations, V camera views per observation, L tokens per row, I of which are image
tokens, and heads of size d. Layers pass on an `update` as models/vla/layers.py describes.
"""

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.models.groot.sizes import GrootSizes
from vlatune.models.vla.layers import (
    LANGUAGE_NORM_NAMES,
    EncoderLayer,
    EncoderNames,
    LanguageLayer,
    rms_norm,
    rope_frequencies,
)
from vlatune.models.vla.parts import (
    LayerLoader,
    frozen_parameter,
    linear_from,
    patchify,
)
from vlatune.ops.plain import Heads, PlainOps, Rope, normalize

# The prefixes of the tensors' names in a checkpoint.
VISION = "backbone.model.model.visual"
LANGUAGE = "backbone.model.model.language_model"

VISION_NORM_EPS = 1e-6
VISION_ROPE_THETA = 10_000.0
VISION_NAMES = EncoderNames(
    norms=("norm1", "norm2"),
    qkv=("attn.qkv",),
    out="attn.proj",
    up="mlp.linear_fc1",
    down="mlp.linear_fc2",
)


class PatchGrid(NamedTuple):
    """The position encodings of an image's patches, which depend only on the image's size.

    ONNX exports name their inputs after these fields, so the fields must not be renamed.
    """

    embedding: Tensor  # [patches, width]: the learned position embedding
    cos: Tensor  # [patches, 1, d / 2]: the RoPE tables
    sin: Tensor


def patch_grid(table: Tensor, rows: int, columns: int, sizes: GrootSizes) -> PatchGrid:
    """Compute the position encodings for an image of `rows` × `columns` patches.

    `table` [side², width] is the learned position embedding, which is interpolated to that size.
    """
    side = math.isqrt(len(table))
    square = table.T.unflatten(1, (side, -1))[None]  # [1, width, side, side]
    resized = F.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)
    pos_embed = patchify(resized[0], 1, sizes.merge).contiguous()

    # Half of a head's rotations encode the patch's row, and the other half its column.
    row_and_column = torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij")
    coordinates = patchify(torch.stack(row_and_column), 1, sizes.merge)  # [patches, 2]
    head_dim = table.shape[1] // sizes.vision_heads
    angles = coordinates[..., None] * rope_frequencies(head_dim // 2, VISION_ROPE_THETA)
    rope = Rope.from_angles(angles.flatten(1)[:, None].to(table))
    return PatchGrid(pos_embed, rope.cos, rope.sin)


class PatchMerger(nn.Module):
    """An MLP that turns each square of neighboring patches into one token of the language model."""

    def __init__(self, loader: LayerLoader, name: str, merged_width: int, token_width: int) -> None:
        super().__init__()
        # The final merger normalizes each patch, and the DeepStack mergers each square of patches.
        (self.norm_width,) = loader.weights.shape(f"{name}.norm.weight")
        self.norm = loader.layer_norm(f"{name}.norm", self.norm_width, VISION_NORM_EPS)
        self.fc1 = loader.linear(f"{name}.linear_fc1", merged_width, merged_width)
        self.fc2 = loader.linear(f"{name}.linear_fc2", merged_width, token_width)

    def forward(self, hidden_states: Tensor) -> Tensor:
        """Merge patches [..., patches, width] into a flat list of tokens [tokens, token_width]."""
        normed = normalize(hidden_states.reshape(-1, self.norm_width), self.norm)
        squares = normed.to(self.fc1.weight.dtype).reshape(-1, self.fc1.in_features)
        return self.fc2(F.gelu(self.fc1(squares)))


class QwenVision(nn.Module):
    """Qwen3-VL's vision tower.

    Besides the image tokens, the tower returns "DeepStack" features from a few of its middle
    layers. The language model adds those to the image tokens after each of its first layers.
    """

    def __init__(self, loader: LayerLoader, config: Any, token_width: int) -> None:
        super().__init__()
        width = config.hidden_size
        conv_shape = (width, 3, config.temporal_patch_size, config.patch_size, config.patch_size)
        conv_weight = loader.fp32.tensor(f"{VISION}.patch_embed.proj.weight", *conv_shape)
        # A still image is repeated along the 3D convolution's time axis, so the weights can be
        # summed over that axis. What is left is a linear layer on flat patches.
        self.patch_embed = linear_from(
            conv_weight.sum(dim=2).flatten(1).to(loader.dtype),
            loader.tensor(f"{VISION}.patch_embed.proj.bias", width),
        )
        num_positions = config.num_position_embeddings
        pos_embed = loader.fp32.tensor(f"{VISION}.pos_embed.weight", num_positions, width)
        self.patch_table = frozen_parameter(pos_embed)

        self.layers = nn.ModuleList(
            EncoderLayer(loader, layer_name, VISION_NAMES, config.num_heads, VISION_NORM_EPS)
            for layer_name in loader.weights.layer_names(f"{VISION}.blocks")
        )
        merged_width = width * config.spatial_merge_size**2
        self.deepstack_indexes = [
            index for index in config.deepstack_visual_indexes if index < len(self.layers)
        ]
        self.deepstack_mergers = nn.ModuleList(
            PatchMerger(loader, f"{VISION}.deepstack_merger_list.{n}", merged_width, token_width)
            for n in range(len(self.deepstack_indexes))
        )
        self.merger = PatchMerger(loader, f"{VISION}.merger", merged_width, token_width)

    def forward(
        self, ops: PlainOps, patches: Tensor, grid: PatchGrid
    ) -> tuple[Tensor, list[Tensor]]:
        """Encode patches [B · V, patches, 3 · patch²] as image tokens and DeepStack features.

        Each of the returned tensors is [B · I, token_width].
        """
        hidden_states = self.patch_embed(patches.to(self.patch_embed.weight.dtype)) + grid.embedding
        rope = Rope(grid.cos[:, 0], grid.sin[:, 0])
        deepstack_features = []
        update = None
        for index, layer in enumerate(self.layers):
            hidden_states, update = layer(ops, hidden_states, update, rope)
            if index in self.deepstack_indexes:
                merger = self.deepstack_mergers[self.deepstack_indexes.index(index)]
                deepstack_features.append(merger(ops.add(hidden_states, update)))
        return self.merger(ops.add(hidden_states, update)), deepstack_features


class QwenLayer(LanguageLayer):
    """A Qwen3 language layer: causal attention with normalized queries and keys, and an MLP."""

    def __init__(
        self, loader: LayerLoader, name: str, width: int, heads: Heads, eps: float
    ) -> None:
        super().__init__(loader, name, width, heads, "silu")

        def load_scale(norm_name: str, size: int) -> Tensor:
            return loader.fp32.tensor(f"{name}.{norm_name}.weight", size)

        attention_norm, mlp_norm = LANGUAGE_NORM_NAMES
        self.attention_norm = rms_norm(load_scale(attention_norm, width), eps)
        self.mlp_norm = rms_norm(load_scale(mlp_norm, width), eps)
        query_scales = load_scale("self_attn.q_norm", heads.size).expand(heads.queries, -1)
        key_scales = load_scale("self_attn.k_norm", heads.size).expand(heads.keys, -1)
        self.head_norm = rms_norm(torch.cat([query_scales, key_scales]), eps)

    def forward(
        self, ops: PlainOps, hidden_states: Tensor, update: Tensor | None, rope: Rope
    ) -> tuple[Tensor, Tensor]:
        """Run the layer on hidden states [B, L, width], and return them and the next update."""
        dtype = self.qkv_proj.weight.dtype
        hidden_states, normed = ops.add_and_norm(hidden_states, update, self.attention_norm, dtype)
        queries, self_kv = self.project_qkv(ops, normed, rope, self.head_norm)
        attn_output = ops.attention(queries, self_kv, mask="causal")
        return self.after_attention(ops, hidden_states, attn_output, self.mlp_norm)


class QwenBackbone(nn.Module):
    """The vision tower and the first `max_layers` language layers. `config` is a Qwen3VLConfig."""

    def __init__(self, loader: LayerLoader, config: Any, max_layers: int) -> None:
        super().__init__()
        weights = loader.weights
        text_config = config.text_config
        self.width = text_config.hidden_size

        embed_name = weights.tied(
            f"{LANGUAGE}.embed_tokens.weight", "backbone.model.lm_head.weight"
        )
        self.embed_tokens = loader.table(embed_name, self.width)
        self.vision = QwenVision(loader, config.vision_config, self.width)
        layer_names = weights.layer_names(f"{LANGUAGE}.layers")
        heads = Heads(
            text_config.num_attention_heads, text_config.num_key_value_heads, text_config.head_dim
        )
        self.layers = nn.ModuleList(
            QwenLayer(loader, layer_name, self.width, heads, text_config.rms_norm_eps)
            for layer_name in layer_names[:max_layers]
        )
        self.inv_freq = frozen_parameter(_mrope_frequencies(text_config).to(loader.device))

        # A regular expression for the checkpoint's tensors that GR00T does not need.
        unused_patterns = ["lm_head", rf"{LANGUAGE}\.norm", "deepstack_merger_list"]
        unused_patterns += [re.escape(f"{layer_name}.") for layer_name in layer_names[max_layers:]]
        self.unused_pattern = "|".join(unused_patterns)

    def forward(
        self,
        ops: PlainOps,
        patches: Tensor,  # [B, V, patches, 3 · patch²], normalized
        grid: PatchGrid,
        input_ids: Tensor,  # [B, L], padded on the right, where causal attention never looks
        position_ids: Tensor,  # [3, 1, L]: each token's time, row and column
        image_indices: Tensor,  # [I]: where the image tokens are in each row
    ) -> Tensor:
        """Return the last loaded layer's hidden states [B, L, width], with no final norm."""
        image_tokens, deepstack_features = self.vision(ops, patches.flatten(0, 1), grid)
        shape = (input_ids.shape[0], -1, self.width)
        image_tokens = image_tokens.reshape(shape).float()
        deepstack_features = [features.reshape(shape).float() for features in deepstack_features]

        hidden_states = F.embedding(input_ids, self.embed_tokens).float()
        hidden_states = hidden_states.index_copy(1, image_indices, image_tokens)
        angles_per_axis = position_ids[:, 0, :, None] * self.inv_freq[:, None]
        rope = Rope.from_angles(angles_per_axis.sum(dim=0))
        update = None
        for index, layer in enumerate(self.layers):
            if 0 < index <= len(deepstack_features):
                features = deepstack_features[index - 1]
                hidden_states = hidden_states.index_add(1, image_indices, features)
            hidden_states, update = layer(ops, hidden_states, update, rope)
        return ops.add(hidden_states, update)


def _mrope_frequencies(config: Any) -> Tensor:
    """Return the frequencies [3, d / 2] of multimodal RoPE, for the time, row and column axes.

    Each frequency belongs to one axis, and is 0 for the other two. The axes take turns until the
    row and the column have as many frequencies as `mrope_section` says. The rest belong to time.
    """
    frequencies = rope_frequencies(config.head_dim, config.rope_parameters["rope_theta"])
    count_per_axis = config.rope_parameters.get("mrope_section", [24, 20, 20])
    axis_of_frequency = torch.zeros(len(frequencies), dtype=torch.long)
    for axis in (1, 2):
        axis_of_frequency[axis : 3 * count_per_axis[axis] : 3] = axis
    return F.one_hot(axis_of_frequency, 3).T * frequencies

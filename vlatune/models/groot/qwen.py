"""GR00T's backbone, Qwen3-VL, up to the last language layer that GR00T reads.

Shapes: B observations of V views, L tokens, I of them image tokens.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.errors import InputError
from vlatune.models.vla.layers import EncoderLayer, EncoderNames, LanguageLayer
from vlatune.models.vla.parts import (
    LayerLoader,
    NetworkSizes,
    frozen_parameter,
    linear_from,
    patchify,
)
from vlatune.ops.plain import Heads, Norm, PlainOps, Rope, normalize

VISION, LANGUAGE = "backbone.model.model.visual", "backbone.model.model.language_model"
VISION_NORM_EPS = 1e-6
VISION_NAMES = EncoderNames(
    norms=("norm1", "norm2"),
    qkv=("attn.qkv",),
    out="attn.proj",
    up="mlp.linear_fc1",
    down="mlp.linear_fc2",
)


class PatchGrid(NamedTuple):
    """What depends on a view's size alone, for each of its patches."""

    embedding: Tensor
    cos: Tensor  # [patches, 1, d / 2]
    sin: Tensor


def patch_grid(table: Tensor, rows: int, columns: int, sizes: NetworkSizes) -> PatchGrid:
    """For a view of so many patches. `table` [side², width] is the learnt embedding."""
    square = table.T.unflatten(1, (math.isqrt(len(table)), -1))[None]
    embedding = F.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)
    places = torch.stack(torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij"))
    half = table.shape[1] // sizes.vision_heads // 2
    frequencies = 1 / 1e4 ** (torch.arange(0, half, 2) / half)
    angles = (
        (patchify(places, 1, sizes.merge)[..., None] * frequencies).flatten(1)[:, None].to(table)
    )
    return PatchGrid(
        patchify(embedding[0], 1, sizes.merge).contiguous(), angles.cos(), angles.sin()
    )


class PatchMerger(nn.Module):
    """Turns each square of neighboring patches into one token of the language model."""

    def __init__(self, loader: LayerLoader, name: str, merged_width: int, token_width: int) -> None:
        super().__init__()
        # The last merger normalizes each patch, and the earlier ones each square.
        (self.norm_width,) = loader.weights.shape(f"{name}.norm.weight")
        self.norm = loader.layer_norm(f"{name}.norm", self.norm_width, VISION_NORM_EPS)
        self.up = loader.linear(f"{name}.linear_fc1", merged_width, merged_width)
        self.down = loader.linear(f"{name}.linear_fc2", merged_width, token_width)

    def forward(self, x: Tensor) -> Tensor:
        normed = normalize(x.reshape(-1, self.norm_width), self.norm).to(self.up.weight.dtype)
        return self.down(F.gelu(self.up(normed.reshape(-1, self.up.in_features))))


class QwenVision(nn.Module):
    def __init__(self, loader: LayerLoader, config: Any, token_width: int) -> None:
        super().__init__()
        exact = loader.exact
        width = config.hidden_size
        kernel_shape = (width, 3, config.temporal_patch_size, config.patch_size, config.patch_size)
        kernel = exact.tensor(f"{VISION}.patch_embed.proj.weight", *kernel_shape)
        # A still image fills every frame of the 3D convolution, so its frames add up to one.
        self.patch_in = linear_from(
            kernel.sum(dim=2).flatten(1).to(loader.dtype),
            loader.tensor(f"{VISION}.patch_embed.proj.bias", width),
        )
        table = exact.tensor(f"{VISION}.pos_embed.weight", config.num_position_embeddings, width)
        self.patch_table = frozen_parameter(table)

        depth = loader.weights.count(f"{VISION}.blocks")
        self.layers = nn.ModuleList(
            EncoderLayer(
                loader, f"{VISION}.blocks.{index}", VISION_NAMES, config.num_heads, VISION_NORM_EPS
            )
            for index in range(depth)
        )
        merged_width = width * config.spatial_merge_size**2
        self.early_layers = [index for index in config.deepstack_visual_indexes if index < depth]
        self.early_mergers = nn.ModuleList(
            PatchMerger(loader, f"{VISION}.deepstack_merger_list.{n}", merged_width, token_width)
            for n in range(len(self.early_layers))
        )
        self.merger = PatchMerger(loader, f"{VISION}.merger", merged_width, token_width)

    def forward(self, ops: PlainOps, patches: Tensor, grid: PatchGrid) -> list[Tensor]:
        """The features that are added after the first language layers, then the image tokens."""
        x = self.patch_in(patches.to(self.patch_in.weight.dtype)) + grid.embedding
        rope = Rope(grid.cos[:, 0], grid.sin[:, 0])
        features = []
        update = None
        for index, layer in enumerate(self.layers):
            x, update = layer(ops, x, update, rope)
            if index in self.early_layers:
                merger = self.early_mergers[self.early_layers.index(index)]
                features.append(merger(ops.add(x, update)))
        return [*features, self.merger(ops.add(x, update))]


class QwenLayer(LanguageLayer):
    def __init__(self, loader: LayerLoader, name: str, config: Any) -> None:
        heads = Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim)
        super().__init__(loader, name, config.hidden_size, heads, "silu")

        def scale(norm: str, width: int) -> Tensor:
            return loader.exact.tensor(f"{name}.{norm}.weight", width)

        self.norms = [
            Norm(scale(norm, config.hidden_size), None, config.rms_norm_eps, centered=False)
            for norm in ("input_layernorm", "post_attention_layernorm")
        ]
        query_scales = scale("self_attn.q_norm", heads.size).expand(heads.queries, -1)
        key_scales = scale("self_attn.k_norm", heads.size).expand(heads.keys, -1)
        scales = torch.cat([query_scales, key_scales])
        self.head_norm = Norm(scales, None, config.rms_norm_eps, centered=False)

    def forward(
        self, ops: PlainOps, x: Tensor, update: Tensor | None, rope: Rope
    ) -> tuple[Tensor, Tensor]:
        x, normed = ops.add_and_norm(x, update, self.norms[0], self.qkv.weight.dtype)
        queries, own = self.project(ops, normed, rope, self.head_norm)
        return self.finish(ops, x, ops.attention(queries, own, mask="causal"), self.norms[1])


class QwenBackbone(nn.Module):
    def __init__(self, loader: LayerLoader, config: Any, max_layers: int) -> None:
        super().__init__()
        weights = loader.weights
        text = config.text_config
        _require_usual(config)
        self.width = text.hidden_size

        words = weights.tied(f"{LANGUAGE}.embed_tokens.weight", "backbone.model.lm_head.weight")
        self.words = loader.table(words, self.width)
        self.vision = QwenVision(loader, config.vision_config, self.width)
        stored = weights.count(f"{LANGUAGE}.layers")
        depth = min(stored, max_layers)
        self.layers = nn.ModuleList(
            QwenLayer(loader, f"{LANGUAGE}.layers.{index}", text) for index in range(depth)
        )
        self.frequencies = frozen_parameter(_frequencies_by_axis(text).to(loader.device))

        spare_layers = "".join(rf"|{LANGUAGE}\.layers\.{i}\." for i in range(depth, stored))
        self.unused = rf"lm_head|{LANGUAGE}\.norm|deepstack_merger_list{spare_layers}"

    def forward(
        self,
        ops: PlainOps,
        patches: Tensor,  # [B, V, patches, 3·patch²], normalised
        grid: PatchGrid,
        tokens: Tensor,  # [B, L], padded on the right, which causal attention never sees
        positions: Tensor,  # [3, 1, L]: time, row and column
        image_at: Tensor,  # [I]
    ) -> Tensor:
        """The last kept layer's output [B, L, width], before any final norm."""
        *early, final = (
            features.reshape(tokens.shape[0], -1, self.width).float()
            for features in self.vision(ops, patches.flatten(0, 1), grid)
        )
        x = F.embedding(tokens, self.words).float().index_copy(1, image_at, final)
        angles = (positions[:, 0, :, None] * self.frequencies[:, None]).sum(dim=0)
        rope = Rope(angles.cos(), angles.sin())
        update = None
        for index, layer in enumerate(self.layers):
            if 0 < index <= len(early):
                x = x.index_add(1, image_at, early[index - 1])
            x, update = layer(ops, x, update, rope)
        return ops.add(x, update)


def _frequencies_by_axis(config: Any) -> Tensor:
    """RoPE's frequencies [3, d / 2]. Each belongs to time, row or column, and is 0 for the others.

    The three axes take turns, until the row and the column have had their shares.
    """
    settings = config.rope_parameters
    exponents = torch.arange(0, config.head_dim, 2).float() / config.head_dim
    axes = torch.zeros(len(exponents), dtype=torch.long)
    shares = settings.get("mrope_section", [24, 20, 20])
    for axis in (1, 2):
        axes[axis : 3 * shares[axis] : 3] = axis
    return F.one_hot(axes, 3).T * (1.0 / settings["rope_theta"] ** exponents)


def _require_usual(config: Any) -> None:
    text = config.text_config
    found = {
        "rope_type": (text.rope_parameters["rope_type"], "default"),
        "language model's hidden_act": (text.hidden_act, "silu"),
        "vision tower's hidden_act": (config.vision_config.hidden_act, "gelu_pytorch_tanh"),
    }
    for setting, (value, usual) in found.items():
        if value != usual:
            raise InputError(f"Its backbone's {setting} is {value!r}; vlatune runs {usual!r}.")

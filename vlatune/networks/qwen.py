"""GR00T's backbone: transformers' Qwen3-VL layers, driven with static shapes.

Upstream's own forward pass reads the image grid back to the host, splits attention image by
image, and computes a language head that GR00T discards. Shapes: B observations of V views,
L tokens, I of them image tokens.
"""

import copy
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.networks.parts import Loader, Sizes, frozen, linear_from, rotate

VISION, LANGUAGE = "backbone.model.model.visual", "backbone.model.model.language_model"


class PatchGrid(NamedTuple):
    """What depends on a view's size alone, for each of its patches."""

    embedding: Tensor
    cos: Tensor
    sin: Tensor


def patch_grid(table: Tensor, rows: int, columns: int, sizes: Sizes) -> PatchGrid:
    """For a view of so many patches. `table` [side², width] is the learnt embedding."""
    square = table.T.unflatten(1, (math.isqrt(len(table)), -1))[None]
    embedding = F.interpolate(square, (rows, columns), mode="bilinear", align_corners=True)
    places = torch.stack(torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij"))
    half = table.shape[1] // sizes.vision_heads // 2
    frequencies = 1 / 1e4 ** (torch.arange(0, half, 2) / half)
    angles = (cut(places, 1, sizes.merge)[..., None] * frequencies).flatten(1)[:, None].to(table)
    return PatchGrid(cut(embedding[0], 1, sizes.merge), angles.cos(), angles.sin())


def cut(pixels: Tensor, patch: int, merge: int) -> Tensor:
    """[..., C, height, width] as [..., patches, C·patch²]. Those of one token lie together."""
    parts = pixels.unflatten(-1, (-1, merge, patch)).unflatten(-4, (-1, merge, patch))
    return parts.movedim((-6, -3, -5, -2), (-7, -6, -5, -4)).flatten(-3).flatten(-5, -2)


class QwenBackbone(nn.Module):
    def __init__(self, loader: Loader, config: Any, most_layers: int) -> None:
        from transformers.models.qwen3_vl import modeling_qwen3_vl as qwen

        super().__init__()
        weights, config = loader.weights, copy.deepcopy(config)
        text, vision = config.text_config, config.vision_config
        self.width = text.hidden_size

        words = weights.tied(f"{LANGUAGE}.embed_tokens.weight", "backbone.model.lm_head.weight")
        self.words = loader.table(words, self.width)
        stored = weights.count(f"{LANGUAGE}.layers")
        depth = min(stored, most_layers)
        vision.depth = weights.count(f"{VISION}.blocks")
        vision.deepstack_visual_indexes = [
            index for index in vision.deepstack_visual_indexes if index < vision.depth
        ]
        text._attn_implementation = "sdpa"
        with torch.device("meta"):
            tower = qwen.Qwen3VLVisionModel(vision)
            layers = nn.ModuleList(qwen.Qwen3VLTextDecoderLayer(text, i) for i in range(depth))
        self.tower, self.layers = (
            loader.fill(tower, VISION),
            loader.fill(layers, f"{LANGUAGE}.layers"),
        )
        del tower.rotary_pos_emb
        self.rope = qwen.Qwen3VLTextRotaryEmbedding(text).to(loader.device)
        # A still image fills every frame of the 3D convolution, so its frames add up to one.
        convolution = tower.patch_embed.proj
        self.patch_in = linear_from(
            convolution.weight.sum(dim=2).flatten(1), frozen(convolution.bias)
        )
        del tower.patch_embed

        spare_layers = "".join(rf"|{LANGUAGE}\.layers\.{i}\." for i in range(depth, stored))
        self.unused = rf"lm_head|{LANGUAGE}\.norm|deepstack_merger_list{spare_layers}"

    def forward(
        self,
        patches: Tensor,  # [B, V, patches, 3·patch²], normalised
        grid: PatchGrid,
        tokens: Tensor,  # [B, L], padded on the right, which causal attention never sees
        positions: Tensor,  # [3, 1, L]: time, row and column
        image_at: Tensor,  # [I]
    ) -> Tensor:
        """The last kept layer's output [B, L, width], before any final norm."""
        *early, final = (
            part.reshape(tokens.shape[0], -1, self.width) for part in self._see(patches, grid)
        )
        x = F.embedding(tokens, self.words).float().index_copy(1, image_at, final.float())
        rope = self.rope(x, positions)
        for index, layer in enumerate(self.layers):
            if 0 < index <= len(early):
                x = x.index_add(1, image_at, early[index - 1].float())
            x = layer(x, position_embeddings=rope)
        return x

    def _see(self, patches: Tensor, grid: PatchGrid) -> list[Tensor]:
        """The features that are added after the first language layers, then the image tokens."""
        tower, x = self.tower, self.patch_in(patches.flatten(0, 1)) + grid.embedding
        features = []
        mergers = dict(
            zip(tower.deepstack_visual_indexes, tower.deepstack_merger_list, strict=True)
        )
        for index, block in enumerate(tower.blocks):
            q, k, v = (
                block.attn.qkv(block.norm1(x)).unflatten(2, (3, block.attn.num_heads, -1)).unbind(2)
            )
            q, k = rotate(q, grid.cos, grid.sin), rotate(k, grid.cos, grid.sin)
            q, k, v = (part.transpose(1, 2) for part in (q, k, v))
            attended = F.scaled_dot_product_attention(q, k, v)
            x = x + block.attn.proj(attended.transpose(1, 2).flatten(2))
            x = x + block.mlp(block.norm2(x))
            if index in mergers:
                features.append(mergers[index](x))
        return [*features, tower.merger(x)]

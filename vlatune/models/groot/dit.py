"""The diffusion transformer of GR00T's action head, which runs at every solver step."""

import torch
from torch import Tensor, nn

from vlatune.models.vla.layers import EncoderNames
from vlatune.models.vla.parts import LayerLoader
from vlatune.ops.plain import Heads, KeyValues, Norm, PlainOps

NAMES = EncoderNames(
    norms=("norm1", "norm3"),
    qkv=("attn1.to_q", "attn1.to_k", "attn1.to_v"),
    out="attn1.to_out.0",
    up="ff.net.0.proj",
    down="ff.net.2",
)
MODULATED_NORM_EPS = 1e-5


class DitBlock(nn.Module):
    """It attends to its own tokens or, if it `is_cross`, to keys and values from the backbone."""

    def __init__(
        self, loader: LayerLoader, name: str, heads: int, eps: float, is_cross: bool
    ) -> None:
        super().__init__()
        hidden, width = loader.weights.shape(f"{name}.{NAMES.up}.weight")
        self.heads = Heads(heads, heads, width // heads)
        self.mlp_norm = Norm(None, None, eps, centered=True)
        parts = NAMES.qkv[:1] if is_cross else NAMES.qkv
        self.project = loader.fused({f"{name}.{part}": width for part in parts}, width)
        self.out = loader.linear(f"{name}.{NAMES.out}", width, width)
        self.up = loader.linear(f"{name}.{NAMES.up}", width, hidden)
        self.down = loader.linear(f"{name}.{NAMES.down}", hidden, width)

    def forward(
        self,
        ops: PlainOps,
        x: Tensor,  # [B, K, S, width]
        update: Tensor | None,
        modulation: Tensor,  # [2, width]: the first norm's scale and shift
        cache: KeyValues | None,
    ) -> tuple[Tensor, Tensor]:
        dtype: torch.dtype = self.out.weight.dtype
        norm = Norm(modulation[0], modulation[1], MODULATED_NORM_EPS, centered=True)
        x, normed = ops.add_and_norm(x, update, norm, dtype)
        if cache is None:
            attended = ops.attention(*ops.qkv_rope(normed, self.project, self.heads))
        else:
            queries = ops.linear(normed, self.project).unflatten(-1, (self.heads.queries, -1))
            attended = ops.attention(queries, cache=cache)
        x, normed = ops.add_and_norm(x, ops.update(attended, self.out), self.mlp_norm, dtype)
        return x, ops.mlp(normed, self.up, self.down)

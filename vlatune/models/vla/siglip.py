"""The vision tower of pi0 and pi0.5."""

import math

from torch import Tensor, nn

from vlatune.models.vla.layers import EncoderLayer, EncoderNames
from vlatune.models.vla.parts import LayerLoader, frozen_parameter, linear_from, patchify
from vlatune.ops.plain import PlainOps

HEADS = 16  # the one size that no tensor's shape gives
NORM_EPS = 1e-6
NAMES = EncoderNames(
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    up="mlp.fc1",
    down="mlp.fc2",
)


class Siglip(nn.Module):
    def __init__(self, loader: LayerLoader, name: str) -> None:
        super().__init__()
        weights = loader.weights
        embedding = f"{name}.embeddings.patch_embedding"
        kernel_shape = weights.shape(f"{embedding}.weight")
        self.width, _, self.patch, _ = kernel_shape
        kernel = loader.tensor(f"{embedding}.weight", *kernel_shape)
        self.patch_in = linear_from(kernel.flatten(1))

        table = f"{name}.embeddings.position_embedding.weight"
        patches = weights.shape(table)[0]
        bias = loader.exact.tensor(f"{embedding}.bias", self.width)
        self.positions = frozen_parameter(loader.exact.tensor(table, patches, self.width) + bias)
        self.image_size = math.isqrt(patches) * self.patch

        self.layers = nn.ModuleList(
            EncoderLayer(loader, f"{name}.encoder.layers.{index}", NAMES, HEADS, NORM_EPS)
            for index in range(weights.count(f"{name}.encoder.layers"))
        )
        self.norm = loader.layer_norm(f"{name}.post_layernorm", self.width, NORM_EPS)

    def forward(self, ops: PlainOps, images: Tensor) -> Tensor:
        """From images [views, 3, side, side] between −1 and 1 to tokens [views, patches, width]."""
        dtype = self.patch_in.weight.dtype
        x = self.patch_in(patchify(images.to(dtype), self.patch)) + self.positions
        update = None
        for layer in self.layers:
            x, update = layer(ops, x, update)
        return ops.add_and_norm(x, update, self.norm, dtype)[1]

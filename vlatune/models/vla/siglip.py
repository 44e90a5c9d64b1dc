"""SigLIP, the vision tower of pi0, pi0.5, SmolVLA and GR00T N1.5."""

import math

from torch import Tensor, nn

from vlatune.models.vla.layers import EncoderLayer, EncoderNames
from vlatune.models.vla.parts import LayerLoader, frozen_parameter, linear_from, patchify
from vlatune.ops.plain import PlainOps

# PaliGemma's values of the two settings that cannot be read from the shape of a tensor.
NUM_HEADS = 16
NORM_EPS = 1e-6
LAYER_NAMES = EncoderNames(
    norms=("layer_norm1", "layer_norm2"),
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    up="mlp.fc1",
    down="mlp.fc2",
)


class Siglip(nn.Module):
    """A vision transformer that turns each patch of an image into one token."""

    def __init__(
        self, loader: LayerLoader, name: str, num_heads: int = NUM_HEADS, eps: float = NORM_EPS
    ) -> None:
        super().__init__()
        weights = loader.weights
        # The patch convolution's stride equals its size, so it is a linear layer on flat patches.
        conv_name = f"{name}.embeddings.patch_embedding"
        conv_shape = weights.shape(f"{conv_name}.weight")
        self.width, _, self.patch_size, _ = conv_shape
        conv_weight = loader.tensor(f"{conv_name}.weight", *conv_shape)
        self.patch_embed = linear_from(conv_weight.flatten(1))

        # The convolution's bias is folded into the position embedding.
        pos_embed_name = f"{name}.embeddings.position_embedding.weight"
        num_patches = weights.shape(pos_embed_name)[0]
        conv_bias = loader.fp32.tensor(f"{conv_name}.bias", self.width)
        pos_embed = loader.fp32.tensor(pos_embed_name, num_patches, self.width)
        self.pos_embed = frozen_parameter(pos_embed + conv_bias)
        self.image_size = math.isqrt(num_patches) * self.patch_size

        self.layers = nn.ModuleList(
            EncoderLayer(loader, layer_name, LAYER_NAMES, num_heads, eps)
            for layer_name in weights.layer_names(f"{name}.encoder.layers")
        )
        self.post_layernorm = loader.layer_norm(f"{name}.post_layernorm", self.width, eps)

    def forward(self, ops: PlainOps, images: Tensor) -> Tensor:
        """Encode images [views, 3, side, side] in [−1, 1] as tokens [views, patches, width]."""
        dtype = self.patch_embed.weight.dtype
        patches = patchify(images.to(dtype), self.patch_size)
        hidden_states = self.patch_embed(patches) + self.pos_embed
        update = None
        for layer in self.layers:
            hidden_states, update = layer(ops, hidden_states, update)
        _, normed = ops.add_and_norm(hidden_states, update, self.post_layernorm, dtype)
        return normed

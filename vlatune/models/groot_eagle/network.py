"""The forward passes of GR00T N1.5 and N1.6. Their action head is in models/groot/head.py.

The "prefix" is the part of the network that runs once per observation. The diffusion transformer
(DiT) in the action head then runs at every solver step, and attends to the prefix's output.

Shapes: B observations, V camera views of each, and L tokens per row, of which I are image tokens.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vlatune.models.groot.head import HEAD, ActionHeadNetwork, GrootContext, HeadShape
from vlatune.models.groot_eagle.backbone import EagleLanguageModel, Siglip2
from vlatune.models.vla.parts import LayerLoader, frozen_parameter
from vlatune.models.vla.siglip import Siglip
from vlatune.ops.plain import KeyValues

# The prefixes of Eagle's tensors in a checkpoint.
N15_EAGLE = "backbone.eagle_model"
N16_EAGLE = "backbone.model"
FUTURE_TOKENS = f"{HEAD}.future_tokens.weight"
# SigLIP's pooling head is never run, and the mask token replaces the state only in training.
UNUSED_PATTERN = rf"vision_model\.head\.|{HEAD}\.mask_token"


@dataclass(frozen=True)
class EagleShape(HeadShape):
    """The network's input at load time: the settings that only the config files show."""

    language_layers: int


class EagleSizes(NamedTuple):
    """The sizes that the processor needs, taken from the loaded network and stored in an export."""

    horizon: int  # actions per chunk of noise; the robot may use only the first few
    action_dim: int  # of the noise, which is padded beyond the robot's actions
    vocabulary_size: int
    patch: int  # the side of an image patch, in pixels
    time_buckets: int  # the number of levels to which the flow time is rounded down


class N15Context(NamedTuple):
    """What N1.5's prefix leaves for the solver's steps. The field names are ONNX input names."""

    cache: Tensor  # [B, L, 2 · blocks · width]: each cross-attention block's keys and values
    lengths: Tensor  # [B], without padding
    state_token: Tensor  # [B, 1, tokens, width]: the state's token, then any future tokens


class EagleNetwork(ActionHeadNetwork):
    """What N1.5 and N1.6 share: Eagle's language model, whose tensor names begin with `eagle`."""

    def __init__(self, loader: LayerLoader, shape: EagleShape, eagle: str) -> None:
        super().__init__(loader, shape)
        self.language = EagleLanguageModel(loader, eagle, shape.language_layers)
        self._load_action_head(loader, self.language.width)

    def _finish_loading(self, loader: LayerLoader, patch_size: int) -> None:
        """Check that no tensor was overlooked, and record the sizes."""
        unused_pattern = f"{UNUSED_PATTERN}|{self.language.unused_pattern}"
        self.skipped_tensors = loader.weights.check_all_read(unused_pattern)
        self.sizes = EagleSizes(
            horizon=self.shape.horizon,
            action_dim=self.action_dim,
            vocabulary_size=len(self.language.embed_tokens),
            patch=patch_size,
            time_buckets=self.shape.time_buckets,
        )


class N15Network(EagleNetwork):
    """GR00T N1.5: one token per patch, and a DiT that attends to the images and text together."""

    HAS_SEPARATE_VISION_STAGE = True

    def __init__(self, loader: LayerLoader, shape: EagleShape) -> None:
        super().__init__(loader, shape, N15_EAGLE)
        self.vision = Siglip(loader, _tower_name(loader, N15_EAGLE))
        token_width = self.language.width
        self.projector = loader.linear(f"{N15_EAGLE}.mlp1.0", self.vision.width, token_width)

        # "Future tokens" are learned tokens between the state and the actions. NVIDIA's code had
        # none until July 2025, so the fine-tunes of that time were trained and saved without them.
        future_tokens = torch.zeros(0, self.width, device=loader.device)
        if FUTURE_TOKENS in loader.weights:
            count = loader.weights.shape(FUTURE_TOKENS)[0]
            future_tokens = loader.fp32.tensor(FUTURE_TOKENS, count, self.width)
        self.future_tokens = frozen_parameter(future_tokens)
        self.tokens_before_actions = 1 + len(future_tokens)
        self._finish_loading(loader, self.vision.patch_size)

    def embed_images(self, pixels: Tensor) -> Tensor:
        """Encode images [B, V, 3, side, side] in [−1, 1] as tokens [B, I, width]."""
        tokens = self.projector(self.vision(self.ops, pixels.flatten(0, 1)))
        return tokens.reshape(pixels.shape[0], -1, self.language.width)

    def encode_prefix(
        self,
        image_tokens: Tensor,
        tokens: Tensor,
        attention_mask: Tensor,
        state: Tensor,
        image_indices: Tensor,
    ) -> N15Context:
        """Run the language model once, and return the keys and values that the DiT attends to."""
        x = self.language(self.ops, tokens, image_tokens, image_indices)
        x, lengths = self._refine_backbone_output(x, attention_mask)
        leading_tokens = self._embed_state(state)[:, None]
        if self.tokens_before_actions > 1:
            future_tokens = self.future_tokens.expand(state.shape[0], -1, -1)
            leading_tokens = torch.cat([leading_tokens, future_tokens], dim=1)
        return N15Context(self.text_kv(x), lengths, leading_tokens[:, None])

    def _caches_by_block(self, prefix: N15Context) -> dict[int, KeyValues]:
        return self._split_cache(prefix.cache, self.text_blocks, prefix.lengths)


class N16Network(EagleNetwork):
    """GR00T N1.6: one token per four patches, and a DiT that reads the text and images in turn."""

    def __init__(self, loader: LayerLoader, shape: EagleShape) -> None:
        super().__init__(loader, shape, N16_EAGLE)
        tower = _tower_name(loader, N16_EAGLE)
        self.vision = Siglip2(loader, tower, f"{N16_EAGLE}.mlp1", self.language.width)
        self._finish_loading(loader, self.vision.patch_size)

    def encode_prefix(
        self,
        patches: Tensor,  # [B, V, patches, 3 · patch²], in [−1, 1]
        tokens: Tensor,
        attention_mask: Tensor,
        state: Tensor,
        image_indices: Tensor,  # [B, I]; they differ by row, since the prompt precedes the images
        text_indices: Tensor,  # [B, L − I], with the padding last
        position_embedding: Tensor,  # [patches, width]
    ) -> GrootContext:
        """Run the backbone once, and return the keys and values that the DiT attends to."""
        width = self.language.width
        image_tokens = self.vision(self.ops, patches.flatten(0, 1), position_embedding)
        image_tokens = image_tokens.reshape(tokens.shape[0], -1, width)
        x = self.language(self.ops, tokens, image_tokens, image_indices)
        x, lengths = self._refine_backbone_output(x, attention_mask)
        text = x.gather(1, text_indices[..., None].expand(-1, -1, width))
        images = x.gather(1, image_indices[..., None].expand(-1, -1, width))
        return GrootContext(
            text_cache=self.text_kv(text),
            image_cache=self.image_kv(images),
            text_lengths=lengths - image_indices.shape[1],
            state_token=self._embed_state(state)[:, None, None],
        )


def _tower_name(loader: LayerLoader, eagle: str) -> str:
    """Return the prefix of SigLIP's tensors, which is shorter in newer versions of transformers."""
    short_name = f"{eagle}.vision_model"
    if f"{short_name}.post_layernorm.weight" in loader.weights:
        return short_name
    return f"{short_name}.vision_model"

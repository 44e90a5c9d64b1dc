"""The forward pass of GR00T N1.7. The action head is in head.py.

The "prefix" is the part of the network that runs once per observation. The diffusion transformer
(DiT) in the action head then runs at every solver step, and attends to the prefix's output.

Shapes: B observations, and L tokens per row, of which I are image tokens.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from vlatune.models.groot.head import ActionHeadNetwork, GrootContext, HeadShape
from vlatune.models.groot.qwen import PatchGrid, QwenBackbone
from vlatune.models.groot.sizes import GrootSizes
from vlatune.models.vla.parts import LayerLoader


@dataclass(frozen=True)
class GrootShape(HeadShape):
    """The network's input at load time: the settings that only the config files show.

    `GrootSizes` goes the other way: the loaded network gives it to the processor.
    """

    backbone: Any  # a Qwen3VLConfig
    language_layers: int  # how many of the language model's layers are run


class GrootLayout(NamedTuple):
    """Where the images and the text lie in every row. The field names are ONNX input names."""

    grid: PatchGrid
    positions: Tensor  # [3, 1, L]: each token's time, row and column, for the rotary embedding
    image_at: Tensor  # the indices of the image tokens, [I]
    text_at: Tensor  # the indices of the others, [L − I]


class GrootNetwork(ActionHeadNetwork):
    """A Qwen3-VL backbone, followed by GR00T's action head."""

    def __init__(self, loader: LayerLoader, shape: GrootShape) -> None:
        super().__init__(loader, shape)
        self.backbone = QwenBackbone(loader, shape.backbone, shape.language_layers)
        self._load_action_head(loader, self.backbone.width)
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
        x = self.backbone(self.ops, patches, layout.grid, tokens, layout.positions, layout.image_at)
        x, lengths = self._refine_backbone_output(x, attention_mask)
        state_token = self._embed_state(state)
        return GrootContext(
            text_cache=self.text_kv(x.index_select(1, layout.text_at)),
            image_cache=self.image_kv(x.index_select(1, layout.image_at)),
            text_lengths=lengths - layout.image_at.shape[0],
            state_token=state_token[:, None, None],
        )

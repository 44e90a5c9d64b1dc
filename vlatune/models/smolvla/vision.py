"""SmolVLM's image encoder: a SigLIP vision tower, whose patches are merged into a few tokens."""

import torch
from torch import Tensor, nn

from vlatune.models.smolvla.architecture import Architecture
from vlatune.models.vla.parts import LayerLoader, frozen_parameter
from vlatune.models.vla.siglip import Siglip
from vlatune.ops.plain import PlainOps


class ImageEncoder(nn.Module):
    """Turns images into tokens for the language model: 64 per image, at SmolVLA's default sizes."""

    def __init__(
        self, loader: LayerLoader, name: str, architecture: Architecture, text_width: int
    ) -> None:
        super().__init__()
        self.tower = Siglip(
            loader, f"{name}.vision_model", architecture.vision_heads, architecture.vision_norm_eps
        )
        self.merge = architecture.patches_per_token_side
        patches_per_side = architecture.image_size // self.tower.patch_size
        self.tokens_per_side = patches_per_side // self.merge

        table_side = self.tower.image_size // self.tower.patch_size
        cells = _position_cells(patches_per_side, table_side, architecture.has_shifted_positions)
        position_ids = (cells[:, None] * table_side + cells).flatten()
        self.tower.pos_embed = frozen_parameter(self.tower.pos_embed[position_ids])

        projection_name = f"{name}.connector.modality_projection.proj"
        merged_width = self.tower.width * self.merge**2
        self.projector = loader.linear(projection_name, merged_width, text_width, bias=False)

    def forward(self, ops: PlainOps, images: Tensor) -> Tensor:
        """Encode images [views, 3, side, side] in [−1, 1] as [views, tokens, text width]."""
        patches = self.tower(ops, images)
        side = self.tokens_per_side
        # [views, token row, patch row, token column, patch column, width]
        grid = patches.unflatten(1, (side, self.merge, side, self.merge))
        merged = grid.transpose(2, 3).flatten(3).flatten(1, 2)
        return self.projector(merged)


def _position_cells(patches_per_side: int, table_side: int, is_shifted: bool) -> Tensor:
    """Return, for each row or column of patches, its row or column in the position embedding.

    An image need not have the size that the embedding was trained at. Each patch takes the cell
    in which its top left corner lies. The float32 rounding here is that of transformers.
    With `is_shifted`, a corner on a cell's edge falls into the cell before it.
    """
    cell_edges = torch.arange(1 / table_side, 1.0, 1 / table_side)
    corners = torch.arange(patches_per_side).float() * (1 / torch.tensor(patches_per_side))
    if is_shifted:
        corners = corners * (1 - 1e-6)
    return torch.bucketize(corners, cell_edges, right=True)

"""The diffusion transformer (DiT) in GR00T's action head, which runs at every solver step."""

from torch import Tensor

from vlatune.models.vla.layers import EncoderNames, GeluLayer
from vlatune.models.vla.parts import LayerLoader
from vlatune.ops.plain import KeyValues, Norm, PlainOps

# What a checkpoint calls the parts of a block.
NAMES = EncoderNames(
    norms=("norm1", "norm3"),
    qkv=("attn1.to_q", "attn1.to_k", "attn1.to_v"),
    out="attn1.to_out.0",
    up="ff.net.0.proj",
    down="ff.net.2",
)
MODULATED_NORM_EPS = 1e-5


class DitBlock(GeluLayer):
    """A DiT block: attention and an MLP, with a first norm that depends on the flow time.

    If `is_cross`, the block cross-attends to keys and values computed from the backbone's output.
    Otherwise it self-attends over the state and action tokens.
    """

    def __init__(
        self, loader: LayerLoader, name: str, heads: int, eps: float, is_cross: bool
    ) -> None:
        super().__init__(loader, name, NAMES, heads)
        self.mlp_norm = Norm(scale=None, shift=None, eps=eps, centered=True)
        # A cross-attention block projects only its queries: its keys and values are cached.
        projections = NAMES.qkv[:1] if is_cross else NAMES.qkv
        sizes = {f"{name}.{projection}": self.width for projection in projections}
        self.in_proj = loader.fused(sizes, self.width)

    def forward(
        self,
        ops: PlainOps,
        hidden_states: Tensor,  # [observations, samples, tokens, width]
        update: Tensor | None,  # the previous block's MLP output, not yet added to hidden_states
        modulation: Tensor,  # [2, width]: the first norm's scale and shift
        kv_cache: KeyValues | None,  # None for a self-attention block
    ) -> tuple[Tensor, Tensor]:
        """Run the block, and return the hidden states and the next update."""
        dtype = self.in_proj.weight.dtype
        norm = Norm(scale=modulation[0], shift=modulation[1], eps=MODULATED_NORM_EPS, centered=True)
        hidden_states, normed = ops.add_and_norm(hidden_states, update, norm, dtype)
        if kv_cache is None:
            queries, self_kv = ops.qkv_rope(normed, self.in_proj, self.heads)
            attn_output = ops.attention(queries, self_kv)
        else:
            queries = ops.linear(normed, self.in_proj).unflatten(-1, (self.heads.queries, -1))
            attn_output = ops.attention(queries, kv_cache=kv_cache)
        return self.after_attention(ops, hidden_states, attn_output, self.mlp_norm)

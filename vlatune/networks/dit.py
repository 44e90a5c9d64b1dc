"""The transformer block of GR00T's action head, less its norms, which differ from use to use."""

from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.networks.parts import Loader


class DitBlock(nn.Module):
    """It attends to its own tokens or, given `memory_width`, to a memory."""

    def __init__(
        self, loader: Loader, name: str, width: int, heads: int, memory_width: int | None = None
    ) -> None:
        super().__init__()
        self.heads = heads
        q, k, v = ({f"{name}.attn1.to_{part}": width} for part in "qkv")
        if memory_width is None:
            self.qkv = loader.fused(q | k | v, width)
        else:
            self.q, self.kv = loader.fused(q, width), loader.fused(k | v, memory_width)
        self.out = loader.linear(f"{name}.attn1.to_out.0", width, width)
        hidden = loader.weights.shape(f"{name}.ff.net.0.proj.weight")[0]
        self.up = loader.linear(f"{name}.ff.net.0.proj", width, hidden)
        self.down = loader.linear(f"{name}.ff.net.2", hidden, width)

    def attend_self(self, x: Tensor, real: Tensor | None = None) -> Tensor:
        """Among x [B, L, width], where `real` [B, L] is false for padding."""
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        return self._attend(q, k, v, real)

    def remember(self, memory: Tensor) -> Tensor:
        """Keys and values [B, M, 2·width], which stay the same at every solver step."""
        return self.kv(memory)

    def attend_memory(self, x: Tensor, remembered: Tensor, real: Tensor | None) -> Tensor:
        k, v = remembered.chunk(2, dim=-1)
        return self._attend(self.q(x), k, v, real)

    def mlp(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x), approximate="tanh"))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor, real: Tensor | None) -> Tensor:
        q, k, v = (part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in (q, k, v))
        mask = None if real is None else real[:, None, None]
        return self.out(F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2))

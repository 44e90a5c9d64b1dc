"""The Gemma layers of pi0 and pi0.5: a prefix that is read once, and an expert that reads it.

Both have a single key-value head. Shapes: B observations, K samples of each, P prefix tokens,
S suffix tokens, h query heads of size d.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from vlatune.networks.parts import Loader, frozen, rotate

NORM_EPS = 1e-6
ROPE_BASE = 10_000.0
NORMS = ("input_layernorm", "post_attention_layernorm")


def rms(x: Tensor, scale: Tensor | None = None) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], scale, NORM_EPS)


def norm_scale(loader: Loader, name: str, width: int) -> Tensor:
    return 1 + loader.exact.tensor(f"{name}.weight", width)  # Gemma stores it about zero


class GemmaLayer(nn.Module):
    """A layer's matrices. The prefix and the expert differ in their norms and their attention."""

    def __init__(self, loader: Loader, name: str, width: int, heads: int, head_dim: int) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, head_dim
        attention, hidden = (
            f"{name}.self_attn",
            loader.weights.shape(f"{name}.mlp.up_proj.weight")[0],
        )
        sizes = {"q": heads * head_dim, "k": head_dim, "v": head_dim}
        self.qkv = loader.fused(
            {f"{attention}.{k}_proj": n for k, n in sizes.items()}, width, False
        )
        self.out = loader.linear(f"{attention}.o_proj", heads * head_dim, width, bias=False)
        gate_and_up = {f"{name}.mlp.{part}_proj": hidden for part in ("gate", "up")}
        self.gate_up = loader.fused(gate_and_up, width, bias=False)
        self.down = loader.linear(f"{name}.mlp.down_proj", hidden, width, bias=False)

    def project(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """From x [..., L, width]: queries [..., L·h, d], and keys and values [..., L, d]."""
        qkv = self.qkv(x).unflatten(-1, (self.heads + 2, self.head_dim))
        qk = rotate(qkv[..., :-1, :], cos[..., None, :], sin[..., None, :])
        # With the heads folded into the queries' length, the one key head is never repeated.
        return qk[..., :-1, :].flatten(-3, -2), qk[..., -1, :], qkv[..., -1, :]

    def combine(self, attended: Tensor) -> Tensor:
        return self.out(attended.unflatten(-2, (-1, self.heads)).flatten(-2))

    def mlp(self, x: Tensor) -> Tensor:
        # With the weights on the left, a CPU's BLAS is a quarter faster on these wide products.
        gate, up = (self.gate_up.weight @ x.flatten(0, -2).T).chunk(2)
        hidden = F.gelu(gate, approximate="tanh").mul_(up).T.contiguous()
        return (self.down.weight @ hidden.T).T.view_as(x)


class GemmaPrefix(nn.Module):
    """The language model, as far as the expert reads it: up to its last keys and values."""

    def __init__(self, loader: Loader, name: str) -> None:
        super().__init__()
        self.depth = loader.weights.count(f"{name}.layers")
        *layers, last = (f"{name}.layers.{index}" for index in range(self.depth))
        self.head_dim, self.width = loader.weights.shape(f"{last}.self_attn.k_proj.weight")
        queries = loader.weights.shape(f"{name}.layers.0.self_attn.q_proj.weight")[0]
        self.heads = queries // self.head_dim
        self.layers = nn.ModuleList(
            GemmaLayer(loader, layer, self.width, self.heads, self.head_dim) for layer in layers
        )
        norms = [f"{layer}.{norm}" for layer in (*layers, last) for norm in NORMS][:-1]
        self.scales = frozen(torch.stack([norm_scale(loader, norm, self.width) for norm in norms]))
        key_and_value = {f"{last}.self_attn.{part}_proj": self.head_dim for part in "kv"}
        self.last_kv = loader.fused(key_and_value, self.width, bias=False)
        exponents = torch.arange(0, self.head_dim, 2).float() / self.head_dim
        self.frequencies = frozen((1.0 / ROPE_BASE**exponents).to(loader.device))

    def rope(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        angles = positions[..., None] * self.frequencies
        return angles.cos(), angles.sin()

    def forward(self, x: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        """Keys and values [B, depth, P, d] of x [B, P, width], whose padding is on the right."""
        cos, sin = self.rope(torch.arange(x.shape[1], device=x.device))
        keys, values = [], []
        layer: GemmaLayer
        for index, layer in enumerate(self.layers):  # type: ignore[assignment]
            q, k, v = layer.project(rms(x, self.scales[2 * index]), cos, sin)
            keys.append(k)
            values.append(v)
            attended = F.scaled_dot_product_attention(
                q[:, None], k[:, None], v[:, None], real[:, None, None]
            )
            x = x + layer.combine(attended[:, 0])
            x = x + layer.mlp(rms(x, self.scales[2 * index + 1]))
        k, v = self.last_kv(rms(x, self.scales[-1])).chunk(2, dim=-1)
        return torch.stack([*keys, rotate(k, cos, sin)], dim=1), torch.stack([*values, v], dim=1)


class GemmaExpert(nn.Module):
    def __init__(self, loader: Loader, name: str, width: int, prefix: GemmaPrefix) -> None:
        super().__init__()
        layers = [f"{name}.layers.{index}" for index in range(prefix.depth)]
        self.layers = nn.ModuleList(
            GemmaLayer(loader, layer, width, prefix.heads, prefix.head_dim) for layer in layers
        )
        self.norm_names = [
            *(f"{layer}.{norm}" for layer in layers for norm in NORMS),
            f"{name}.norm",
        ]

    def forward(
        self,
        x: Tensor,  # [B, K, S, width]
        modulation: Tensor,  # [norms, 3, width]: each one's scale and shift, and its branch's gate
        keys: Tensor,  # [B, depth, P, d]
        values: Tensor,
        rope: tuple[Tensor, Tensor],  # each [B, 1, S, d / 2]
        hidden: Tensor,  # [B, 1, S·h, P + S]: which keys each query may not see
    ) -> Tensor:
        def normed(x: Tensor, norm: int) -> Tensor:
            return torch.addcmul(modulation[norm, 1], rms(x), modulation[norm, 0])

        samples, tokens = x.shape[1], keys.shape[2]
        layer: GemmaLayer
        for index, layer in enumerate(self.layers):  # type: ignore[assignment]
            q, k, v = layer.project(normed(x, 2 * index), *rope)
            q = q * layer.head_dim**-0.5
            # The prefix's keys are met where they lie: not copied for each sample, or each step.
            on_prefix = (q.flatten(1, 2) @ keys[:, index].mT).unflatten(1, (samples, -1))
            scores = torch.cat([on_prefix, q @ k.mT], dim=-1).masked_fill(hidden, -torch.inf)
            shares = scores.softmax(dim=-1, dtype=torch.float32).to(v.dtype)
            from_prefix = shares[..., :tokens].flatten(1, 2) @ values[:, index]
            attended = from_prefix.unflatten(1, (samples, -1)) + shares[..., tokens:] @ v
            x = x + layer.combine(attended) * modulation[2 * index, 2]
            x = x + layer.mlp(normed(x, 2 * index + 1)) * modulation[2 * index + 1, 2]
        return normed(x, -1)

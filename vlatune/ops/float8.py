"""A linear layer in 8-bit floats (FP8), with one scale per output channel and one per token."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

FLOAT8 = torch.float8_e4m3fn
FLOAT8_MAX = torch.finfo(FLOAT8).max
MIN_ROW_MAGNITUDE = 1e-12  # a row of zeros must not get a scale of zero


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return x [..., width] in FP8, and the float32 scales [..., 1] that restore it."""
    x = x.float()
    scales = x.abs().amax(dim=-1, keepdim=True).clamp(min=MIN_ROW_MAGNITUDE) / FLOAT8_MAX
    return (x / scales).to(FLOAT8), scales


class Float8Linear(nn.Module):
    """A linear layer with FP8 weights, no bias and a bf16 output."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        values, scales = quantize(weight)
        self.weight = nn.Parameter(values, requires_grad=False)
        self.scales = nn.Parameter(scales.T.contiguous(), requires_grad=False)  # [1, outputs]

    def forward(self, x: Tensor) -> Tensor:
        """Quantize x [..., inputs] to FP8, multiply it by the weights, and return [..., outputs].

        The product is computed in bf16, which holds every FP8 value and runs on any device.
        """
        values, scales = quantize(x)
        product = F.linear(values.bfloat16(), self.weight.bfloat16())
        return (product * scales * self.scales).bfloat16()

"""A linear layer in 8-bit floats, with one scale for each output channel and each token."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

FLOAT8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FLOAT8).max
SMALLEST_PEAK = 1e-12  # a row of zeros must not get a scale of zero


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return x [..., width] in FP8, and the float32 scales [..., 1] that restore it."""
    x = x.float()
    scales = x.abs().amax(dim=-1, keepdim=True).clamp(min=SMALLEST_PEAK) / LARGEST
    return (x / scales).to(FLOAT8), scales


class Float8Linear(nn.Module):
    """It has no bias, and its output is bf16."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        values, scales = quantize(weight)
        self.weight = nn.Parameter(values, requires_grad=False)
        self.scales = nn.Parameter(scales.T.contiguous(), requires_grad=False)  # [1, outputs]

    def forward(self, x: Tensor) -> Tensor:
        """The product is taken in bf16, which holds every FP8 value and runs on any device."""
        values, scales = quantize(x)
        product = F.linear(values.bfloat16(), self.weight.bfloat16())
        return (product * scales * self.scales).bfloat16()

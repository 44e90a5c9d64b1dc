"""The plain operations, with their float32 matrix products run by oneDNN on an x86 CPU.

torch gives such products to Intel's MKL, which is about half as fast as oneDNN on an AMD CPU with
AVX-512. Both libraries ship with torch and compute in full float32, but they sum in different
orders. So a model must not switch between them from one release to the next, or the last bits of
its stored results would change.
"""

import torch
from torch import Tensor, nn

from vlatune.ops.plain import Activation, Matrix, PlainOps, activate


class OneDnnOps(PlainOps):
    """`PlainOps` for float32 weights on a CPU. These have no gradients, and cannot be exported."""

    @staticmethod
    def can_run(device: torch.device, dtype: torch.dtype) -> bool:
        """Return whether weights of this device and type can use these operations."""
        return (
            device.type == "cpu"
            and dtype == torch.float32
            and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
            and torch.backends.mkldnn.is_available()
            and hasattr(torch.ops.mkldnn, "_linear_pointwise")  # torch has no public equivalent
        )

    def linear(self, x: Tensor, layer: Matrix, activation: Activation | None = None) -> Tensor:
        """Apply a linear layer, and then the activation, if any."""
        assert isinstance(layer, nn.Linear)
        x = x.float()
        # The last three arguments ask oneDNN for no activation of its own.
        out = torch.ops.mkldnn._linear_pointwise(x, layer.weight, layer.bias, "none", [], "")
        return activate(out, activation) if activation else out

    def gated_mlp(self, x: Tensor, gate_up: Matrix, down: Matrix, activation: Activation) -> Tensor:
        """Return down(activation(gate(x)) · up(x)). `gate_up` holds both input projections."""
        gate, up = self.linear(x, gate_up).chunk(2, dim=-1)
        return self.linear(activate(gate, activation).mul_(up), down)

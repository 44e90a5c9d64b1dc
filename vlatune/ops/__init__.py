"""The few operations that the transformers of every VLA are written in.

`plain.py` defines them in torch. `fused.py` runs the same operations as Triton kernels.
"""

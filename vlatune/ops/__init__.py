"""The tensor operations that every VLA's transformer layers are built from.

`plain.py` defines the operations in ordinary torch. `fused.py` runs the same operations on a GPU
as the Triton kernels in `kernels/`, and `tiles.py` chooses those kernels' block sizes.
`onednn.py` is a faster form of the plain operations for some CPUs.
"""

"""The Triton kernels that `FusedOps` launches.

Arguments in capitals are compile-time constants. They come from a model's widths and from the
tiles, never from the batch size, the prompt or the number of samples, so a change in those never
triggers a compilation. No kernel uses atomics, so the same inputs give the same bits.

A "program" is Triton's word for one block of threads. A pointer argument that is None turns its
feature off at compile time. Every kernel's OVERLAP argument is explained in `wait_for_inputs`.
"""

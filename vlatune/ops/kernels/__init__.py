"""The Triton kernels behind `FusedOps`.

Arguments in capitals are fixed when a kernel is compiled. They come from a model's widths and from
the tiles, and never from the batch, the prompt or K, so none of those can cause a compilation.
No kernel uses atomics, so the same inputs give the same bits.
"""

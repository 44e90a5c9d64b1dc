"""The interface through which vlatune runs any policy, and the code that batches and times it.

Three classes build on each other: `Backend` (observations in, chunks out), `Sampler` (encode once,
then turn noise into chunks) and `FlowBackend` (a sampler that integrates a velocity field).
"""

"""The action heads that `vlatune train --family` chooses among, one per module.

A head adds a training loss and a sampler to the network that all families share. To add a family,
subclass `base.ActionHead` and list the class in `HEAD_CLASSES`.
"""

# Each family's class, as "module:Class". The classes are named and not imported, so that reading
# this table loads no torch, and only a diffusion policy loads diffusers.
HEAD_CLASSES = {
    "flow": "vlatune.models.small.heads.flow:FlowHead",
    "mse": "vlatune.models.small.heads.mse:MseHead",
    "diffusion": "vlatune.models.small.heads.diffusion:DiffusionHead",
    "meanflow": "vlatune.models.small.heads.meanflow:MeanFlowHead",
    "sfp": "vlatune.models.small.heads.sfp:SfpHead",
    "sfpj": "vlatune.models.small.heads.sfpj:JointSfpHead",
}
FAMILIES = tuple(HEAD_CLASSES)

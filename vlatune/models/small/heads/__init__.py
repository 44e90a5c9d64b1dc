"""The kinds of action head that `vlatune train` fits. Each module has one, named `Policy`."""

FAMILIES = ("flow", "mse", "diffusion", "meanflow", "sfp", "sfpj")

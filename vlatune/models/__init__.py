"""Turn anything that `--model` takes into a policy.

`loading.load` is the entry point. Each kind of checkpoint is a model family: one folder with a
`family.py`, and one line in `registry.py`. `checkpoints/`, `transforms/` and `vla/` are shared.
"""

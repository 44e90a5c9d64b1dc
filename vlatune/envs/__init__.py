"""The environments that a policy is evaluated in.

base.py defines the interface, and registry.py finds an environment from its `--env` name. Each
built-in simulator has a subpackage, and gym.py adapts any Gymnasium environment.
"""

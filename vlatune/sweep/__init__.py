"""Evaluate a policy at many settings, in a simulator or on a real robot.

The commands `grid` and `tune` are built from these parts, in this order:

- `options` holds what the user asked for, and `defaults` the knob values to try otherwise.
- `setup` loads the policy and the environment, and checks that they fit each other.
- `plan` lists the cells (the settings to evaluate), the tasks and the number of episodes.
- `session` opens the run's store, and runs the episodes that it lacks through an evaluator:
  `in_sim` or `on_robot`.

A run can be resumed, so `protocol`, `probe` and `env_changes` refuse to add episodes once the
conditions, the policy or the environment have changed. `timing` measures the policy's latency,
and `forecast` estimates how long a sweep will take.
"""

"""Decide which action the robot executes at each control step, and when to ask for a new chunk.

A policy returns a chunk of H actions. The robot executes s of them and then replans: it sends a
new observation and gets a new chunk. The same code does this in a simulated sweep and on a real
robot, so what was measured is what gets deployed. Nothing here imports torch.

- `knobs`, `setting`, `phases`: the choices that can be tuned, such as s and solver steps (N).
- `scheduler`: the state machine that applies a setting. Start reading here.
- `realtime`: runs a scheduler on the real clock.
- `candidates`: picks one of several sampled chunks.
- `requests`: what a scheduler asks of the policy, in batches.
- `tallies`: per-episode counters, such as those that measure how smooth the motion was.
- `profile`, `fingerprint`: a tuned setting saved as a file, and what it was measured with.
"""

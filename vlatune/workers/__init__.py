"""Runs simulators in parallel worker processes, on this machine or on a Ray cluster.

Workers hold the environments and never load the policy. Each steps its episodes until they need
new action chunks, and sends those requests to the main process, which has the policy answer them.

- `rollout`: the episode loop inside a worker.
- `process` and `process_main`: the two ends of the connection to a worker process.
- `pool`: the worker pool, which replaces a worker that dies or hangs.
- `runner`: distributes episodes over the pool, and passes their requests to the policy.
- `executor`: how many workers to start, and where. `ray_cluster` and `ray_actors` do this on Ray.
"""

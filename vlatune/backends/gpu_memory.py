"""Divide a GPU's free memory between the policy's batches and the simulators."""

import numpy as np
import torch

from vlatune.backends.base import Backend, typical_prompt
from vlatune.backends.batching import GPU_BATCH
from vlatune.machine import available_memory_bytes

BATCH_SHARE = 1 / 3  # of the free memory; simulators that render on the GPU need the rest
TRIAL_ROWS = 4  # the batch size at which memory is measured
HEADROOM = 1.5  # for longer prompts, the CUDA graphs' copy of the KV cache, and fragmentation
PROBE_ROWS = 8  # a run measures spread on this many observations at once, whatever the batch size


def shares_host_memory(device: str | torch.device) -> bool:
    """Return whether the GPU has no memory of its own, as on a Jetson."""
    return bool(torch.cuda.get_device_properties(device).is_integrated)


def free_bytes(device: str | torch.device) -> int:
    """Return the memory that is still available to the GPU."""
    if shares_host_memory(device):  # CUDA would count the page cache as taken
        return available_memory_bytes()
    torch.cuda.empty_cache()
    free, _total = torch.cuda.mem_get_info(device)
    return free


def fit_batch(policy: Backend) -> None:
    """Measure the memory that one observation takes, and set the policy's batch size from it."""
    obs = policy.example(typical_prompt(policy)).take(np.zeros(TRIAL_ROWS, int))
    noise = np.zeros((TRIAL_ROWS, *policy.spec.noise_shape), np.float32)
    bytes_before = torch.cuda.memory_allocated(policy.device)
    torch.cuda.reset_peak_memory_stats(policy.device)
    policy.sample(obs, 1, noise=noise)
    call_bytes = torch.cuda.max_memory_allocated(policy.device) - bytes_before
    row_bytes = HEADROOM * call_bytes / TRIAL_ROWS
    rows_that_fit = int(BATCH_SHARE * free_bytes(policy.device) / row_bytes)
    policy.batch = min(max(rows_that_fit, 1), GPU_BATCH)
    policy.batch_gpu_bytes = int(max(policy.batch, PROBE_ROWS) * row_bytes)

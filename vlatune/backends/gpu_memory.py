"""How a GPU's free memory is shared between the policy's batches and the simulators."""

import numpy as np
import torch

from vlatune.backends.base import Backend
from vlatune.backends.batching import GPU_BATCH
from vlatune.backends.staged import typical_prompt
from vlatune.machine import available_memory_bytes

BATCH_SHARE = 1 / 3  # of the free memory; simulators that render on the GPU need the rest
TRIAL_ROWS = 4
HEADROOM = 1.5  # for longer prompts, the graphs' copy of the KV cache, and fragmentation
PROBE_ROWS = 8  # a run's probe asks for so many observations at once, whatever the batch


def shares_host_memory(device: str | torch.device) -> bool:
    """True on a Jetson."""
    return bool(torch.cuda.get_device_properties(device).is_integrated)


def free_bytes(device: str | torch.device) -> int:
    if shares_host_memory(device):  # CUDA would count the page cache as taken
        return available_memory_bytes()
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def fit_batch(policy: Backend) -> None:
    """Measure the memory that one observation takes, and set the policy's batch from it."""
    obs = policy.example(typical_prompt(policy)).take(np.zeros(TRIAL_ROWS, int))
    noise = np.zeros((TRIAL_ROWS, *policy.spec.noise_shape), np.float32)
    before = torch.cuda.memory_allocated(policy.device)
    torch.cuda.reset_peak_memory_stats(policy.device)
    policy.sample(obs, 1, noise=noise)
    row_bytes = HEADROOM * (torch.cuda.max_memory_allocated(policy.device) - before) / TRIAL_ROWS
    fitting = int(BATCH_SHARE * free_bytes(policy.device) / row_bytes)
    policy.batch = min(max(fitting, 1), GPU_BATCH)
    policy.batch_gpu_bytes = int(max(policy.batch, PROBE_ROWS) * row_bytes)

"""Identify a user's own policy, so that a stored run or a tuned setting notices when it changes."""

import hashlib

import numpy as np
import torch

from vlatune.plugins import source_hash

MAX_NESTING = 4  # how many levels of lists and dicts are searched for weights


def hash_policy_object(policy: object) -> str:
    """Return the SHA-256 of a policy's source and of the modules, tensors and arrays it holds."""
    digest = hashlib.sha256(source_hash(type(policy)).encode())
    # The policy itself is included, since it may be an nn.Module too.
    attributes = {**vars(type(policy)), **vars(policy), "": policy}
    for name in sorted(attributes):
        digest.update(_hash_weights(attributes[name], MAX_NESTING))
    return digest.hexdigest()


def _hash_weights(value: object, levels_left: int) -> bytes:
    """Return the joined hashes of the arrays in `value`, which is empty if it holds none."""
    if isinstance(value, torch.nn.Module):
        value = value.state_dict()
    if isinstance(value, dict | list | tuple) and levels_left:
        items = value.values() if isinstance(value, dict) else value
        return b"".join(_hash_weights(item, levels_left - 1) for item in items)
    if isinstance(value, torch.Tensor):
        value = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        return hashlib.sha256(value.tobytes()).digest()
    return b""

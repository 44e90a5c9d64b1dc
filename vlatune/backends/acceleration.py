"""The default path of a VLA on CUDA: compiled, captured, and checked against itself run eagerly."""

import logging
import os

import torch

from vlatune.backends.staged import require_parity
from vlatune.backends.vla import VlaBackend
from vlatune.config import cache_folder
from vlatune.errors import RunError, choose, describe
from vlatune.networks.compiled import Replayed

SWITCH = "VLATUNE_COMPILE"
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 1e-1}  # in the model's units, which are about 1
WAY_OUT = f"{SWITCH}=off runs it eagerly"

log = logging.getLogger("vlatune")


def keep_compiled_code() -> None:
    """Before anything imports torch's compiler, which would settle on a temporary folder."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))


def is_wanted(device: torch.device) -> bool:
    usual = "on" if device.type == "cuda" else "off"
    return choose(SWITCH, os.environ.get(SWITCH) or usual, ("on", "off")) == "on"


def accelerate(policy: VlaBackend) -> None:
    """Prompts and frames of several shapes go through now, so that none compiles in mid-episode."""
    log.info("Compiling the network. The first time takes minutes; %s.", WAY_OUT)
    trials, network = list(policy.trials(*[(1, 1)] * 4)), policy.network
    expected = policy.answers(trials)
    network.encode, network.velocity = Replayed(network.encode), Replayed(network.velocity)
    try:
        policy.answers(trials)
    except Exception as error:
        raise RunError(f"Compiling failed with {describe(error):.500}. {WAY_OUT}.") from error
    what = f"The compiled network disagrees with the eager one ({WAY_OUT})"
    require_parity(expected, policy.answers(trials), TOLERANCES[policy.dtype], what)

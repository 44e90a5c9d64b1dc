"""The default path of a VLA on CUDA: compiled and captured before its first episode."""

import contextlib
import dataclasses
import logging
import os

import torch

from vlatune.backends.vla import VlaBackend
from vlatune.config import cache_folder
from vlatune.errors import InputError, choose
from vlatune.networks.compiled import SWITCH, WAY_OUT, Arena, Replayed

WORDS = range(0, 160, 4)

log = logging.getLogger("vlatune")


def keep_compiled_code() -> None:
    """Before anything imports torch's compiler, which would settle on a temporary folder."""
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))


def is_wanted(device: torch.device) -> bool:
    usual = "on" if device.type == "cuda" else "off"
    return choose(SWITCH, os.environ.get(SWITCH) or usual, ("on", "off")) == "on"


def accelerate(policy: VlaBackend) -> None:
    """Prompts and frames of several shapes go through now, so that none stalls an episode."""
    log.info("Compiling the network. The first time takes minutes; %s", WAY_OUT)
    network, arena = policy.network, Arena(policy.device)
    network.encode = Replayed(network.encode, policy.dtype, arena)
    network.velocity = Replayed(network.velocity, policy.dtype, arena)
    for obs, noise in policy.trials(*[(1, 1)] * 4):
        policy.sample(obs, 1, noise=noise[:, 0])
    # pi0.5 spells out its state, so its length moves with the arm. This state is the shortest.
    state = policy.recipe.state.restore(torch.full(obs.state.shape, -1 + 1e-3)).numpy()
    with contextlib.suppress(InputError):  # at the model's limit
        for words in WORDS if policy.recipe.family.startswith("pi") else ():
            longer = dataclasses.replace(obs, state=state, prompt=["the " * words])
            policy.sample(longer, 1, noise=noise[:, 0])

"""Tiny GR00T N1.5 and N1.6 checkpoints, each with the actions that upstream's own code gave.

Every weight was drawn at random. Upstream ran in float32, one observation at a time, with torch's
attention in place of flash-attn, and with a smaller Eagle config and tokenizer in its source tree.
- n1.6-*: `Gr00tPolicy` of Isaac-GR00T ead5283. For n1.6-december, its padding to a square and its
  id for DROID were taken out, since the first release had neither. In n1.6-past-frames, the
  earlier frame of each camera was its present one upside down.
- n1.5-NAME: `Gr00tPolicy` of Isaac-GR00T 4af2b62, with the data config NAME. n1.5-own has a data
  config of its own, and no future tokens, like a fine-tune from before July 2025.
- n1.5-lerobot: `GrootPolicy` and the processors of lerobot 0.4.4.
"""

import dataclasses
import tarfile
from pathlib import Path
from typing import NamedTuple

import numpy as np

import vlatune

ARCHIVE = Path(__file__).parents[1] / "fixtures/upstream/groot-eagle.tar.xz"


class Case(NamedTuple):
    """Two observations with different prompts, their noise, and upstream's actions at N steps."""

    obs: vlatune.Observation
    noise: np.ndarray
    N: int
    actions: np.ndarray

    def error_of(self, policy):
        """Return the policy's largest error, as a share of the largest action."""
        actions = policy.sample(self.obs, self.N, noise=self.noise)
        return np.abs(actions - self.actions).max() / np.abs(self.actions).max()


def unpack(folder):
    """Unpack every checkpoint into `folder`, and return that folder."""
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def read_case(checkpoint):
    """Read the case in a checkpoint's folder."""
    arrays = np.load(checkpoint / "case.npz")
    images = {key.removeprefix("image."): arrays[key] for key in arrays if key.startswith("image.")}
    obs = vlatune.Observation(arrays["state"], images, arrays["prompts"].tolist())
    if checkpoint.name == "n1.6-past-frames":
        flipped = {camera: frames[:, ::-1].copy() for camera, frames in images.items()}
        obs = dataclasses.replace(obs, past=(dataclasses.replace(obs, images=flipped),))
    actions = arrays["actions"]
    if "libero" in checkpoint.name.lower():
        # NVIDIA converts the gripper in its LIBERO clients, and vlatune does so in the policy.
        actions[..., -1] = np.where(actions[..., -1] > 0.5, -1, 1)
    return Case(obs, arrays["noise"], int(arrays["N"]), actions)

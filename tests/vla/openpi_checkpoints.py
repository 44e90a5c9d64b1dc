"""Tiny JAX checkpoints that openpi saved, and the actions that its own code gives for them.

tests/fixtures/upstream/openpi-jax.tar.xz was made with openpi 15a9616, JAX 0.5.3 and Orbax 0.11.13,
with Gemma and SigLIP shrunk and every weight drawn at random. It holds:

- PI0, saved by openpi's `save_state` while sharded over four devices;
- LORA, saved likewise on one device, with its frozen weights in bfloat16;
- PI05, saved as openpi's released checkpoints are, with no "value" in its names;
- tokenizer/, a SentencePiece model of 340 tokens that was trained on a few sentences;
- actions.npz, what `create_trained_policy(config, folder).infer` returned in float32 for `inputs`,
  under each config's name. "other alphas" is LORA with its two alphas multiplied by 2 and by 0.5.
  "old gripper" is pi0_aloha with the gripper functions from before openpi's commit acda45e;
- configs.json, each flow config's default prompt, token limit and metadata, and the other configs.

PI0 and PI05 have statistics for every robot. Those of DROID and ALOHA are padded to 32 numbers.
"""

import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import tomli_w
from helpers import TESTS, unpack_fixtures

import vlatune

ARCHIVE = TESTS / "fixtures/upstream/openpi-jax.tar.xz"
PI0 = "checkpoints/pi0_libero/mine/100"
LORA = "checkpoints/pi0_libero_low_mem_finetune/mine/100"
PI05 = "pi05_libero"
TOKENIZER = "tokenizer/paligemma_tokenizer.model"
PROMPT = " Open the top_drawer\n"

with tarfile.open(ARCHIVE) as _archive:
    CONFIGS = json.load(_archive.extractfile("./configs.json"))


def unpack(monkeypatch):
    """Unpack the archive into the working folder, with the tokenizer where openpi caches it."""
    unpack_fixtures(".", ARCHIVE)
    shutil.copytree("tokenizer", "openpi-cache/big_vision")
    monkeypatch.setenv("OPENPI_DATA_HOME", str(Path("openpi-cache").absolute()))
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))


def write_card(checkpoint, keys=None, **openpi):
    """Write card.toml with these top-level `keys` and this [openpi] table, and return its name."""
    card = {"checkpoint": checkpoint, **(keys or {}), "openpi": openpi}
    Path("card.toml").write_text(tomli_w.dumps(card))
    return "card.toml"


def inputs(spec, prompt=PROMPT):
    """Return the observation and the noise that openpi was given."""
    generator = np.random.RandomState(0)  # NumPy never changes this generator's stream
    frames = generator.randint(256, size=(3, 1, 240, 320, 3)).astype(np.uint8)
    state = generator.uniform(0, 1, (1, spec.state_dim))
    noise = generator.standard_normal((1, spec.horizon, 32)).astype(np.float32)
    images = dict(zip(spec.cameras, frames, strict=False))
    return vlatune.Observation(state, images, [prompt]), noise


def difference(model, name):
    """Return how far a model is from openpi's actions `name`, as a fraction of the largest."""
    policy = vlatune.load(model, "cpu")
    obs, noise = inputs(policy.spec, policy.default_prompt or PROMPT)
    expected = np.load("actions.npz")[name]
    actions = policy.sample(obs, noise=noise)[0]
    assert actions.shape == expected.shape
    return np.abs(actions - expected).max() / np.abs(expected).max()

"""`vlatune train`: from demonstrations to a checkpoint folder."""

import dataclasses
import json
import logging
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from vlatune.config import path_to_str
from vlatune.data.demos import Demos
from vlatune.data.sources import read_demos
from vlatune.envs.fit import require_fit
from vlatune.envs.registry import find_env
from vlatune.errors import InputError
from vlatune.models.small.backend import MANIFEST, WEIGHTS, Manifest, normalize_prompt, save
from vlatune.models.small.heads.base import build_head
from vlatune.models.small.network import MlpShape
from vlatune.plugins import absolute_code_ref
from vlatune.spec import PolicySpec
from vlatune.train.examples import Examples
from vlatune.train.fit import Training
from vlatune.train.options import TrainOptions

DEFAULT_S = 8
UNFINISHED = "unfinished.safetensors"

log = logging.getLogger("vlatune")


def train(options: TrainOptions, progress: Callable[[int, float, float], None]) -> dict[str, Any]:
    """Fit and save a policy, and return what `--json` prints.

    `progress` gets the steps done, the loss, and the share done of this command's steps.
    """
    demos = read_demos(options.data)
    manifest = _describe_policy(options, demos)
    examples = Examples(demos, manifest.network)
    folder = _claim(Path(options.out).expanduser())
    facts = options.model_dump(include={"steps", "seed"}) | {"data_sha256": demos.sha256}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(options.seed)
        network = build_head(options.family, manifest.network)
        parameters = sum(weight.numel() for weight in network.parameters())
        purpose = json.dumps(manifest.model_dump(include={"family", "network"}) | facts)
        training = Training(network, examples, options.steps, folder / UNFINISHED, purpose)
        log.info(
            "Fitting %s parameters to %s steps in %s episodes, with the cameras: %s",
            *(f"{count:,}" for count in (parameters, len(examples), len(demos.episode_ends))),
            ", ".join(manifest.network.cameras) or "none",
        )
        if first := training.done:
            log.info("Going on from step %s", f"{first:,}")
        for loss in training.run():
            progress(training.done, loss, (training.done - first) / (options.steps - first))
    losses = training.curve()
    facts |= {"data": Path(options.data).name, "loss": losses[-1][1]}
    update = {"N": network.N, "training": facts | {"losses": losses}}
    save(folder, manifest.model_copy(update=update), network.state_dict())
    (folder / UNFINISHED).unlink(missing_ok=True)
    return {
        "model": path_to_str(folder),
        "family": options.family,
        "parameters": parameters,
        **facts,
    }


def _describe_policy(options: TrainOptions, demos: Demos) -> Manifest:
    if not demos.action.size:
        raise InputError(f"{options.data} lacks the array 'action', so there is nothing to learn.")
    cameras = tuple(demos.cameras) if options.camera is None else options.camera
    sizes: dict[str, Any] = {
        "cameras": () if [name.lower() for name in cameras] == ["none"] else cameras,
        "horizon": options.horizon,
        "state_dim": demos.state.shape[1],
        "action_dim": demos.action.shape[1],
    }
    stated: dict[str, Any] = {
        "s": min(DEFAULT_S, options.horizon),
        "N": 1,
        "rate_hz": demos.rate_hz,
    }
    if options.env is not None:
        try:
            env = find_env(options.env)
        except InputError as error:
            raise InputError(f"{error} Or train without --env, and give it to `grid`.") from None
        # A sweep's --camera can match the data's names to the environment's.
        require_fit(dataclasses.replace(PolicySpec(**sizes, **stated), cameras=()), env, {})
        stated |= {key: getattr(env.spec, key) for key in ("action_meaning", "action_kind")}
        stated["env"] = absolute_code_ref(env.name)
        stated["rate_hz"] = env.spec.rate_hz or demos.rate_hz
    if len(prompts := sorted(set(map(normalize_prompt, demos.prompts)))) > 1:
        sizes["prompts"] = prompts
    sizes["width"] = options.width
    # Mirroring would belie any frames, and the geometry needs the block's pose.
    if stated.get("env") == "pusht" and not sizes["cameras"] and sizes["state_dim"] == 5:
        network = MlpShape.parse({**sizes, "frame": "pusht"})
    else:
        network = MlpShape.parse({**sizes, "anchored": demos.anchored_dimensions()})
    return Manifest.parse({"family": options.family, "network": network, **stated})


def _claim(folder: Path) -> Path:
    """Find out now, and not after training, whether the policy can be saved."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(
            f"Cannot write to the folder {folder}: {error.strerror}. Choose another --out."
        ) from None
    if (folder / MANIFEST).exists() or (
        (folder / WEIGHTS).exists() and not (folder / UNFINISHED).exists()
    ):
        raise InputError(f"{folder} already holds a policy. Choose another --out, or delete it.")
    return folder

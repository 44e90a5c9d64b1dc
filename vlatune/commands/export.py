"""`vlatune export`: a policy as ONNX graphs, kept only if they agree with it."""

import functools
import gc
import json
import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import safetensors.torch
import torch

from vlatune.backends.staged import Staged
from vlatune.errors import InputError, RunError
from vlatune.flow.solvers import SolverConfig
from vlatune.models.checkpoints.cards import SPEC_KEYS
from vlatune.models.loading import load
from vlatune.models.onnx.backend import FORMAT, GRAPHS, MANIFEST, PATCHES, require_runtime
from vlatune.models.onnx.graph import OnnxGraph, arguments_of, write_graph
from vlatune.models.small import backend
from vlatune.models.vla.backend import VlaBackend
from vlatune.models.vla.serialize import TOKENIZER, to_plain
from vlatune.plugins import require_package
from vlatune.spec import Array, Observation

TOLERANCE = 1e-4  # in the model's units
TRACED, CHECKED = ((2, 3), (3, 2), (2, 2)), ((1, 1), (1, 2), (2, 1))  # rows and samples

log = logging.getLogger("vlatune")


def export(model: str, out: Path, env: str | None = None) -> dict[str, Any]:
    """Gives what `--json` prints. `out` appears whole, or not at all."""
    require_runtime()
    require_package("onnxscript", "vlatune export", "onnx")
    out = out.resolve()
    try:
        if out.exists() and any(out.iterdir()):
            raise InputError(f"{out} is not empty. Choose another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent)
    except OSError as error:
        raise InputError(
            f"Cannot write to {out}: {error.strerror}. Choose another --out."
        ) from None
    with scratch:
        folder, policy = Path(scratch.name, "export"), _exportable(model, env)
        trials = list(policy.trials(*CHECKED))
        expected = _answers(policy, trials)
        try:
            folder.mkdir()
            _write(policy, folder)
            del policy  # two full-size copies may not fit
            gc.collect()
            log.info("Checking the graphs against torch")
            found = _answers(_exportable(folder, None, is_export=True), trials)
            if not (gap := float(np.abs(found - expected).max())) <= TOLERANCE:
                raise RunError(
                    f"The export differs from torch by {gap:.1e}, and {TOLERANCE:.0e} is allowed. "
                    "Nothing is kept."
                )
            out.mkdir(exist_ok=True)
            for path in sorted(folder.iterdir(), key=lambda path: path.name == MANIFEST):
                shutil.move(path, out)
        except OSError as error:
            raise RunError(f"Cannot write {out}: {error.strerror}. Nothing is kept.") from None
    size = sum(path.stat().st_size for path in out.rglob("*"))
    return {"model": str(out.absolute()), "bytes": size, "largest_difference": gap}


def _exportable(model: str | Path, env: str | None, is_export: bool = False) -> Staged:
    policy = load(model, "cpu", env=env)
    if (
        not isinstance(policy, Staged)
        or not hasattr(policy.network, "velocity")
        or policy.spec.fixed
    ):
        raise InputError(
            "Only pi0, pi0.5, GR00T and the flow policies of vlatune train can be exported: the "
            "graphs are a flow's prefix and its velocity."
        )
    if isinstance(policy.network.encode, OnnxGraph) != is_export:
        raise InputError(f"{model} is an export already.")
    return policy


def _answers(policy: Staged, trials: Sequence[tuple[Observation, Array]]) -> Array:
    """In the model's units."""
    solver_configs = [SolverConfig(2, "euler"), SolverConfig(2, "midpoint")]
    chunks = (
        one for obs, noise in trials for one in policy.draw_at_each(obs, solver_configs, noise)
    )
    return np.concatenate([one.normalised.ravel() for one in chunks])


def _write(policy: Staged, folder: Path) -> None:
    network, spec = policy.network, vars(policy.spec)
    stated = {key: spec[key] for key in sorted(SPEC_KEYS) if spec[key] is not None}
    manifest = {"format": FORMAT, "source": policy.checkpoint_hash(), "spec": stated}
    for name, calls in _calls(policy).items():
        log.info("Writing %s", GRAPHS[name])
        is_split = name == "encode" and isinstance(policy, VlaBackend)
        write_graph(
            getattr(network, "whole_prefix" if is_split else name), calls, folder / GRAPHS[name]
        )
    if isinstance(policy, VlaBackend):
        manifest |= {"recipe": to_plain(policy.recipe), "sizes": to_plain(network.sizes)}
        policy.tokenizer.save_pretrained(folder / TOKENIZER)
        if network.sizes.patch:
            shutil.copy(
                policy.recipe.tokenizer.file("preprocessor_config.json"), folder / TOKENIZER
            )
            (folder / PATCHES).write_bytes(safetensors.torch.save({"table": network.patch_table}))
    else:
        assert isinstance(policy, backend.TrainedPolicy)
        weights = dict(network.named_parameters())
        statistics = {k: v for k, v in network.state_dict().items() if k not in weights}
        backend.save(folder, policy.manifest, statistics)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def _calls(policy: Staged) -> dict[str, list[dict[str, Any]]]:
    """The arguments of each of the network's functions, at sizes that differ in every way."""
    network, seen = policy.network, dict[str, Any]()

    def spy(name: str, method: Any, *args: Any, **kwargs: Any) -> Any:
        seen[name] = arguments_of(method, *args, **kwargs)
        return method(*args, **kwargs)

    names = [name for name in GRAPHS if hasattr(network, name)]
    spies: Any = {name: functools.partial(spy, name, getattr(network, name)) for name in names}
    calls: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    with mock.patch.multiple(network, **spies), torch.no_grad():
        for obs, noise in policy.trials(*TRACED):
            policy.sample(obs, 1, noise=noise, samples=noise.shape[1])
            if isinstance(policy, VlaBackend):
                network.timing(policy.clock(0.5))  # the policy may have had it cached
                first = next(iter(seen["encode"]))
                seen["encode"][first] = policy.pixels(policy.views(obs))
            for name in names:
                calls[name].append(seen[name])
    return calls

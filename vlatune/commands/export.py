"""`vlatune export`: write a policy as ONNX graphs, and keep them only if they agree with it."""

import gc
import json
import logging
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vlatune.arrays import Array
from vlatune.backends.base import Backend
from vlatune.backends.examples import random_inputs
from vlatune.errors import InputError, RunError
from vlatune.flow.solvers import SolverConfig
from vlatune.models import registry
from vlatune.models.checkpoints.cards import SPEC_KEYS
from vlatune.models.family import ModelFamily
from vlatune.models.loading import load
from vlatune.models.onnx.family import FORMAT, MANIFEST
from vlatune.models.onnx.graph import require_runtime
from vlatune.observation import Observation
from vlatune.plugins import require_package

TOLERANCE = 1e-4  # in the model's units
# Each is (observations, chunks sampled per observation). The graphs are traced at none of them.
CHECKED_SIZES = ((1, 1), (1, 2), (2, 1))

log = logging.getLogger("vlatune")


def export(model: str, out: Path, env: str | None = None) -> dict[str, Any]:
    """Export `model` into `out`, which appears whole or not at all. Return what `--json` prints."""
    require_runtime()
    require_package("onnxscript", "vlatune export", "onnx")
    out = out.resolve()
    with _scratch_folder_beside(out) as scratch:
        policy = load(model, "cpu", env=env)
        _exporting_family(policy)  # refuses a policy that cannot be exported, before it is run
        if policy.is_export:
            raise InputError(f"{model} is an export already.")
        trials = list(random_inputs(policy.spec, policy.example_prompts(), CHECKED_SIZES))
        expected = _normalized_chunks(policy, trials)
        folder = Path(scratch, "export")
        try:
            folder.mkdir()
            _write(policy, folder)
            del policy  # two full-size copies may not fit in memory
            gc.collect()
            log.info("Checking the graphs against torch")
            actual = _normalized_chunks(load(folder, "cpu"), trials)
            difference = float(np.abs(actual - expected).max())
            if not difference <= TOLERANCE:  # so that NaN fails too
                raise RunError(
                    f"The export differs from torch by {difference:.1e}, and {TOLERANCE:.0e} is "
                    "allowed. Nothing is kept."
                )
            out.mkdir(exist_ok=True)
            # The manifest moves last, so a folder that has one is whole.
            for path in sorted(folder.iterdir(), key=lambda path: path.name == MANIFEST):
                shutil.move(path, out)
        except OSError as error:
            raise RunError(f"Cannot write {out}: {error.strerror}. Nothing is kept.") from None
    size = sum(path.stat().st_size for path in out.rglob("*"))
    return {"model": str(out.absolute()), "bytes": size, "largest_difference": difference}


def _scratch_folder_beside(out: Path) -> "tempfile.TemporaryDirectory[str]":
    """Check that `out` is empty or absent, and make a temporary folder on the same disk."""
    try:
        if out.exists() and any(out.iterdir()):
            raise InputError(f"{out} is not empty. Choose another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=f".{out.name}.", dir=out.parent)
    except OSError as error:
        raise InputError(
            f"Cannot write to {out}: {error.strerror}. Choose another --out."
        ) from None


def _exporting_family(policy: Backend) -> ModelFamily:
    """Return the family that can export `policy`, or raise InputError."""
    for family in registry.FAMILIES:
        if family.can_export(policy):
            return family
    names = [family.exportable_name for family in reversed(registry.FAMILIES)]
    raise InputError(
        f"Only {', '.join(filter(None, names))} can be exported: the graphs are a flow's prefix "
        "and its velocity."
    )


def _normalized_chunks(policy: Backend, trials: Sequence[tuple[Observation, Array]]) -> Array:
    """Return the chunks of each (observation, noise) under two solvers, flat and normalized."""
    solver_configs = [SolverConfig(2, "euler"), SolverConfig(2, "midpoint")]
    values = []
    for obs, noise in trials:
        for chunks in policy.draw_at_each(obs, solver_configs, noise):
            values.append(chunks.normalized.ravel())
    return np.concatenate(values)


def _write(policy: Backend, folder: Path) -> None:
    """Have the policy's family write its files, and then write export.json."""
    spec = {key: getattr(policy.spec, key) for key in sorted(SPEC_KEYS)}
    spec["prompt"] = policy.default_prompt or None
    spec["reset_pose"] = policy.reset_pose
    manifest = {
        "format": FORMAT,
        "source": policy.checkpoint_hash(),
        "spec": {key: value for key, value in spec.items() if value is not None},
    }
    manifest |= _exporting_family(policy).write_export(policy, folder)
    (folder / MANIFEST).write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")

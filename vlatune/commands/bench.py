"""`vlatune bench`: what a policy costs on this machine."""

import dataclasses
import functools
import itertools
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from vlatune.backends.base import BLANK_OBSERVATION_HINTS, Backend, as_input_error
from vlatune.backends.batching import open_batcher
from vlatune.backends.energy import joules_per_call
from vlatune.backends.placement import device_name, dtype_name
from vlatune.backends.sampler import Sampler
from vlatune.backends.staged import Staged, typical_prompt
from vlatune.commands.options import BenchOptions
from vlatune.flow.solvers import SolverConfig
from vlatune.models.loading import load
from vlatune.models.onnx.backend import OnnxNetwork, OnnxSmall
from vlatune.spec import Array, Observation

LEAST_CALLS = 3


@dataclass(frozen=True)
class Latency:
    """At batch 1, from a raw observation to actions on the host. The parts are medians."""

    N: int | None
    solver: str | None
    calls: int
    p50_ms: float
    p99_ms: float
    preprocessing_ms: float | None
    prefix_ms: float | None
    step_ms: float | None  # for each evaluation of the network
    joules: float | None


@dataclass(frozen=True)
class Throughput:
    batch: int
    N: int | None
    ms: float
    observations_per_second: float


@dataclass(frozen=True)
class BenchResult:
    device: str
    dtype: str
    engine: str | None
    rows: tuple[Latency, ...]
    throughput: tuple[Throughput, ...]
    peak_host_gb: float
    peak_device_gb: float | None

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)


def run_bench(options: BenchOptions, loaded: Backend | None = None) -> BenchResult:
    policy = load(loaded or options.model, options.device, options.dtype)
    policy.refuse_unsupported(options.model_dump())
    spec, is_gpu = policy.spec, policy.device_kind() == "cuda"
    steps = sorted(options.N or ({spec.N} if "N" in spec.fixed else {2, spec.N}))
    solver_configs = list(
        itertools.starmap(SolverConfig, itertools.product(steps, options.solver or ["euler"]))
    )
    batches = options.batch or ((1, 2) if spec.large and not is_gpu else (1, 8, 32))
    obs, bench = (
        policy.example(
            options.prompt or typical_prompt(policy), (options.size[0], options.size[-1])
        ),
        Bench(policy, options),
    )
    with open_batcher(policy), as_input_error(*BLANK_OBSERVATION_HINTS):
        rows = tuple(bench.latency(obs, solver_config) for solver_config in solver_configs)
        deepest = SolverConfig(steps[-1], solver_configs[0].solver)
        rates = tuple(bench.throughput(obs, deepest, batch) for batch in batches)
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )
    device = torch.cuda.max_memory_reserved(policy.device) / 1e9 if is_gpu else None
    if isinstance(getattr(policy, "network", None), OnnxNetwork) or isinstance(policy, OnnxSmall):
        device = None  # ONNX Runtime has an allocator of its own
    return BenchResult(
        device=device_name(policy.device),
        dtype=dtype_name(policy.dtype),
        engine=policy.engine_name(),
        rows=rows,
        throughput=rates,
        peak_host_gb=host,
        peak_device_gb=device,
    )


class Bench:
    def __init__(self, policy: Backend, options: BenchOptions) -> None:
        self._policy, self._seconds = policy, options.seconds

    def latency(self, obs: Observation, solver_config: SolverConfig) -> Latency:
        policy = self._policy
        call = self._call(obs, solver_config)
        ms, parts = self._repeat(lambda: [self._timed(call)[1]])[:, 0], [None] * 3
        if isinstance(policy, Sampler):
            parts = np.median(
                self._repeat(lambda: self._parts(policy, obs, solver_config), 0.3), 0
            ).tolist()
            parts[0] = parts[0] if isinstance(policy, Staged) else None
        N, solver = (
            None if knob in policy.spec.fixed else v for knob, v in solver_config._asdict().items()
        )
        p50, p99 = np.percentile(ms, [50, 99]).tolist()
        (before, prefix, step), joules = parts, joules_per_call(call, policy.device)
        return Latency(N, solver, len(ms), p50, p99, before, prefix, step, joules)

    def throughput(self, obs: Observation, solver_config: SolverConfig, batch: int) -> Throughput:
        call = self._call(obs.take(np.zeros(batch, int)), solver_config)
        ms = float(np.median(self._repeat(lambda: [self._timed(call)[1]], 0.3)))
        N = None if "N" in self._policy.spec.fixed else solver_config.N
        return Throughput(batch, N, ms, batch / ms * 1000)

    def _call(self, obs: Observation, solver_config: SolverConfig) -> Callable[[], Array]:
        """One that has run once, and so is warm."""
        (call := functools.partial(self._policy.sample, obs, *solver_config))()
        return call

    @torch.inference_mode()
    def _parts(self, policy: Sampler, obs: Observation, solver_config: SolverConfig) -> list[float]:
        if isinstance(policy, Staged):
            inputs, preprocessing = self._timed(policy.preprocess, obs)
            context, prefix = self._timed(policy.prefix, inputs)
        else:
            (context, prefix), preprocessing = self._timed(policy.encode, obs), 0.0
        x = torch.randn(1, *policy.spec.noise_shape, device=policy.device)
        _, solving = self._timed(policy.solve, context, x, solver_config, lambda dx, x, t: dx)
        return [preprocessing, prefix, solving / (policy.evaluations(solver_config) or 1)]

    def _timed(self, call: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
        start, result = time.perf_counter(), call(*arguments)
        if (device := torch.device(self._policy.device)).type != "cpu":
            torch.accelerator.synchronize(device)
        return result, (time.perf_counter() - start) * 1000

    def _repeat(self, measure: Callable[[], list[float]], share: float = 1.0) -> Array:
        """For that share of the time. Only the whole call needs more than one sample."""
        found, end = list[list[float]](), time.perf_counter() + self._seconds * share
        while len(found) < (LEAST_CALLS if share == 1 else 1) or time.perf_counter() < end:
            found.append(measure())
        return np.array(found)

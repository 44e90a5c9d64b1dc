"""The jobs that gpu.py runs, each in a process of its own.

A job yields its findings, and times only within `with alone()`. It imports what it needs itself,
so that no engine's imports touch another's.
"""

import contextlib
import gc
import importlib
import os
import subprocess
import sys
import tempfile
import time

import numpy as np

PEER_PROMPT_TOKENS = {"pi0": 20, "pi05": 60}  # realtime-vla's own benchmark has no prompt
CAMERAS = {
    "pi0": ("image", "image2"),
    "pi05": ("image", "image2"),
    "groot": ("image", "wrist_image"),
    "smolvla": ("image", "image2"),
}
NOISE_SHAPES = {"pi0": (50, 32), "pi05": (50, 32), "groot": (40, 132), "smolvla": (50, 32)}
DEFAULT_N = {"pi0": 10, "pi05": 10, "groot": 4, "smolvla": 10}
ERROR_SAMPLES = 24  # a chunk's errors move together, so one chunk says little
ENGINES_WITH_ERRORS = ("vlatune", "vlatune-fp8", "vlatune-fp32", "lerobot")


def timed(call, calls):
    """Warm `call` up, and return the p50 and p99 of so many calls."""
    for _ in range(3):
        call()
    marks = [time.perf_counter()]
    for _ in range(calls):
        call()
        marks.append(time.perf_counter())
    p50, p99 = np.percentile(np.diff(marks) * 1000, [50, 99])
    return {"p50_ms": p50, "p99_ms": p99}


def row(model, engine, N, batch, times):
    """Return a finding that adds one timing to the rows of gpu.json."""
    return {"rows": {"model": model, "engine": engine, "N": N, "batch": batch, **times}}


def trial_inputs(model, rows):
    """Return the fields of an observation and its noise, which every engine gets alike."""
    from observations import observation

    shape = (rows, *NOISE_SHAPES[model])
    noise = np.random.default_rng(0).standard_normal(shape, np.float32)
    return observation(CAMERAS[model], rows=rows), noise


def save(alone, options, model):
    """Save the checkpoint, and lerobot's actions in fp32, from which every error is measured."""
    import stock
    import stock_checkpoints
    import torch

    folder = options.folder / model
    if not (options.folder / f"{model}.saved").exists():
        stock_checkpoints.save_libero(folder, model, options.tiny, options.device)
        (options.folder / f"{model}.saved").touch()
        _free_memory()
    for old in options.folder.glob(f"{model}-*.npy"):
        old.unlink()
    torch.backends.cudnn.allow_tf32 = False
    fields, noise = trial_inputs(model, ERROR_SAMPLES)
    peer = stock.Stock(folder, options.tiny, device=options.device)
    np.save(options.folder / f"{model}-exact.npy", peer.sample(fields, DEFAULT_N[model], noise))
    yield {}


def _free_memory():
    import torch

    gc.collect()
    torch.cuda.empty_cache()


def vlatune_engine(alone, options, model):
    """Time vlatune's start with an empty kernel cache, and then its calls in bf16."""
    folder = options.folder / model
    with tempfile.TemporaryDirectory() as cache:
        command = [sys.executable, "-m", "vlatune", "check", "--model", folder, "--out", cache]
        command += ["--device", options.device, "--prompt", "open the drawer"]
        with alone():
            started = time.perf_counter()
            subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": cache}, check=True)
            seconds = time.perf_counter() - started
    yield {"starts": {"model": model, "seconds": seconds}}

    from vlatune.backends.placement import device_name

    yield {"devices": device_name(options.device)}
    yield from _time_vlatune(alone, options, model, "bf16", "vlatune")


def other_precisions(alone, options, model):
    """Time vlatune in fp8, if the GPU has it, and in fp32."""
    import torch

    from vlatune.ops.tiles import Gpu

    if options.device != "cpu" and Gpu.of(torch.device(options.device)).has_fp8:
        yield from _time_vlatune(alone, options, model, "fp8", "vlatune-fp8")
        _free_memory()
    yield from _time_vlatune(alone, options, model, "fp32", "vlatune-fp32")


def _time_vlatune(alone, options, model, dtype, engine):
    """Save vlatune's actions in one precision, and time its calls."""
    import vlatune

    policy = vlatune.load(options.folder / model, options.device, dtype)
    yield {"engines": {"model": model, "dtype": dtype, "engine": policy.engine_name()}}
    fields, noise = trial_inputs(model, ERROR_SAMPLES)
    obs = vlatune.Observation(**fields)
    # Row by row, so that the error is that of the kernels that are timed.
    actions = [policy.sample(obs.take([i]), noise=noise[[i]]) for i in range(len(obs))]
    np.save(options.folder / f"{model}-{engine}.npy", np.concatenate(actions))
    default_N = DEFAULT_N[model]
    cases = [(default_N, 1, 200), (2, 1, 200), (default_N, 32, 8)]  # (N, batch size, calls)
    if dtype == "fp32":
        cases = [(default_N, 1, 5)]
    for N, batch, calls in cases:
        copies = obs.take(np.zeros(batch, int))
        with alone():
            times = timed(lambda: policy.sample(copies, N), 1 if options.tiny else calls)  # noqa: B023
        yield row(model, engine, N, batch, times)


def libero_sweep(alone, options, model):
    """Measure throughput in the middle half of a sweep, when every worker is up and has work."""
    import vlatune

    policy = vlatune.load(options.folder / model, options.device)
    draw_chunks = policy.draw_chunks
    calls = []
    is_counting = []

    def counted(obs, *arguments):
        started = time.perf_counter()
        chunks = draw_chunks(obs, *arguments)
        calls.append((started, time.perf_counter(), len(obs)))
        return chunks

    def begin(progress):
        if not is_counting:  # the probe and the timings come before the first progress
            is_counting.append(stack.enter_context(alone()))
            calls.clear()

    policy.draw_chunks = counted
    episodes = 1 if options.tiny else 80
    with tempfile.TemporaryDirectory() as out, contextlib.ExitStack() as stack:
        started = time.perf_counter()
        grid = {"env": "libero:spatial", "tasks": 0, "s": 5, "N": 10, "episodes": episodes}
        result = vlatune.grid(model=policy, out=out, progress=begin, report=False, **grid)
        seconds = time.perf_counter() - started
    starts, ends, sizes = np.transpose(calls)
    first, last = np.searchsorted(np.cumsum(sizes), np.array([0.25, 0.75]) * sizes.sum())
    span = starts[last] - starts[first]
    yield {
        "sweeps": {
            "observations_per_second": sizes[first:last].sum() / span,
            "mean_batch": sizes[first:last].mean(),
            "policy_busy": (ends - starts)[first:last].sum() / span,
            "episodes": episodes,
            "whole_command_s": seconds,
            "renderer": result.protocol["renderer"],
        }
    }


def lerobot_engine(alone, options, model):
    """Save lerobot's actions in bf16, and time it with and without torch.compile."""
    import stock

    folder = options.folder / model
    N = DEFAULT_N[model]
    fields, noise = trial_inputs(model, ERROR_SAMPLES)
    peer = stock.Stock(folder, options.tiny, bf16=True, device=options.device)
    np.save(options.folder / f"{model}-lerobot.npy", peer.sample(fields, N, noise))
    _free_memory()

    def call():
        peer.sample(fields, N, noise[:1])

    with alone():
        times = timed(call, 1 if options.tiny else 10)
    yield row(model, "lerobot", N, 1, times)
    if options.device != "cpu":
        peer.compile(options.compile_mode)
        timed(call, 1)
        with alone():
            times = timed(call, 50)
        yield row(model, "lerobot-compiled", N, 1, times)


def realtime_vla(alone, options, model):
    """Time realtime-vla, which starts from frames that are already 224 px and has no tokenizer."""
    import torch

    sys.path.append(options.realtime_vla)
    module = importlib.import_module(f"{model}_infer")
    bf16 = {"dtype": torch.bfloat16, "device": "cuda"}
    weights = {"language_embeds": torch.randn(PEER_PROMPT_TOKENS[model], 2048, **bf16)}
    if model == "pi0":
        peer = module.Pi0Inference(weights, 2, 50)
        state = [torch.randn(32, **bf16)]
    else:
        peer = module.Pi05Inference(weights, 2, 50, discrete_state_input=False)
        state = []
    for weight in peer.weights.values():
        weight.normal_(0, 0.02)
    frames = np.concatenate(list(trial_inputs(model, 1)[0]["images"].values()))
    pixels = torch.tensor(frames[:, :224, :224])
    noise = torch.randn(50, 32, **bf16)

    def call():
        peer.forward(pixels.cuda().bfloat16() / 127.5 - 1, *state, noise).cpu()

    with alone():
        times = timed(call, 200)
    yield row(model, "realtime-vla", 10, 1, times)


def errors(folder, models):
    """Yield mean differences from lerobot in fp32, less the gripper, which rounding can flip."""
    for model in models:
        for engine in ENGINES_WITH_ERRORS:
            files = [folder / f"{model}-{name}.npy" for name in (engine, "exact")]
            if all(file.exists() for file in files):
                actions, exact = map(np.load, files)
                gap = float(np.abs(actions - exact)[..., :6].mean())
                yield {"model": model, "engine": engine, "mean": gap}

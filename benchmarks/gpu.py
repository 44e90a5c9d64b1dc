"""The whole GPU benchmark: full-size random weights, beside stock lerobot and realtime-vla.

python benchmarks/gpu.py FOLDER [--models pi0,pi05,groot] [--realtime-vla CHECKOUT]
python benchmarks/gpu.py FOLDER --tiny --device cpu    tries the script itself

FOLDER keeps the checkpoints, 30 GB in all. It exits 1 if vlatune in bf16 is further from stock's
fp32 than twice what stock's own bf16 is.
"""

import argparse
import gc
import importlib
import sys
import time
from pathlib import Path

import numpy as np
import stock
import stock_checkpoints as builder
import torch

import vlatune
from vlatune.analysis.bench import BenchOptions, run_bench
from vlatune.report.terminal import print_bench

PROMPT_TOKENS = {"pi0": 20, "pi05": 60}  # for realtime-vla, whose own benchmark has none


def timed(name, call, calls):
    for _ in range(3):
        call()
    marks = [time.perf_counter() for _ in range(calls + 1) if call() is not None]
    p50, p99 = np.percentile(np.diff(marks) * 1000, [50, 99])
    print(f"{name:<32}p50 {p50:8.2f} ms   p99 {p99:8.2f} ms", flush=True)


def realtime_vla(checkout, kind, frames):
    """It starts from frames that are already 224 px, and has no tokenizer to run."""
    sys.path.append(checkout)
    module, bf16 = (
        importlib.import_module(f"{kind}_infer"),
        {"dtype": torch.bfloat16, "device": "cuda"},
    )
    weights = {"language_embeds": torch.randn(PROMPT_TOKENS[kind], 2048, **bf16)}
    if kind == "pi0":
        peer, state = module.Pi0Inference(weights, 2, 50), [torch.randn(32, **bf16)]
    else:
        peer, state = module.Pi05Inference(weights, 2, 50, discrete_state_input=False), []
    for weight in peer.weights.values():
        weight.normal_(0, 0.02)
    pixels, noise = torch.tensor(frames[:, :224, :224]), torch.randn(50, 32, **bf16)
    return lambda: peer.forward(pixels.cuda().bfloat16() / 127.5 - 1, *state, noise).cpu()


def compare(kind, asked):
    folder, device = Path(asked.folder, kind).absolute(), asked.device
    if not folder.exists():
        if kind == "groot":
            builder.save_native_groot(folder, builder.libero_robot(), asked.tiny)
        else:
            builder.save_pi(folder, kind, asked.tiny, empty_cameras=1, dtype="bfloat16")
    policy = vlatune.load(folder, device, "bf16")
    N, calls = policy.spec.N, 5 if asked.tiny else 200
    fields = stock.observation(policy.spec.cameras, rows=1)
    noise = np.random.default_rng(0).standard_normal((1, *policy.spec.noise_shape), np.float32)
    ours = policy.sample(vlatune.Observation(**fields), noise=noise)
    print(f"\n== {kind}")
    options = {"N": [2, N], "solver": "euler,heun", "seconds": 0.1 if asked.tiny else 3}
    print_bench(run_bench(BenchOptions.parse(options), policy), sys.stdout)
    timed(f"vlatune, N={N}", lambda: policy.sample(vlatune.Observation(**fields)), calls)
    if kind == "groot":
        robot, one = builder.libero_robot(), folder.with_name("groot-one-camera")
        robot[1]["video"]["modality_keys"] = ["image"]
        if not one.exists():
            builder.save_native_groot(one, robot, asked.tiny)
        policy = vlatune.load(one, device, "bf16")
        timed("vlatune, one camera", lambda: policy.sample(vlatune.Observation(**fields)), calls)
    policy = None
    exact = stock.Stock(folder, asked.tiny, device=device).sample(fields, N, noise)
    gc.collect()
    peer = stock.Stock(folder, asked.tiny, bf16=True, device=device)
    errors = [np.abs(x - exact)[..., :6].mean() for x in (ours, peer.sample(fields, N, noise))]
    print("bf16's mean difference from stock's fp32: {:.1e}, stock's own {:.1e}".format(*errors))
    timed("lerobot", lambda: peer.sample(fields, N, noise), calls // 4)
    if device != "cpu":
        peer.compile()
        timed("lerobot, compiled", lambda: peer.sample(fields, N, noise), calls)
    if asked.realtime_vla and kind in PROMPT_TOKENS:
        frames = np.concatenate(list(fields["images"].values()))
        timed("realtime-vla", realtime_vla(asked.realtime_vla, kind, frames), calls)
    return errors[0] <= 2 * errors[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--models", default="pi0,pi05,groot")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--realtime-vla")
    parser.add_argument("--tiny", action="store_true")
    asked = parser.parse_args()
    agreed = [compare(kind, asked) for kind in asked.models.split(",")]
    sys.exit(not all(agreed))

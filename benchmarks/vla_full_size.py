"""Full-size pi0, pi0.5 or GR00T on a CPU beside stock lerobot: parity, speed, loading and memory.

Usage: python benchmarks/vla_full_size.py pi0|pi05|groot FOLDER

FOLDER keeps the random checkpoint (up to 10 GB) and each stage's results. Stock needs 20 GB of RAM,
so each stage is a process of its own. Parity is checked with non-square images, a batch of two
prompts and, for pi0 and pi0.5, an empty camera and relative actions. It exits 1 past 1e-4 in fp32.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from observations import observation

DEPTHS = (1, 2, 4, 10)
BF16_N = 2


def timed(call):
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def peak_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def build(kind, folder):
    import stock_checkpoints as builder
    import torch

    if kind == "groot":
        builder.save_native_groot(folder / "model", builder.libero_robot(), tiny=False)
        fields, shape = (
            observation(("image", "wrist_image"), size=(240, 256), rows=2),
            (40, 132),
        )
    else:
        settings = {"empty_cameras": 1, "use_relative_actions": True, "dtype": torch.bfloat16}
        builder.save_pi(folder / "model", kind, tiny=False, **settings)
        fields, shape = observation(("image", "image2"), size=(240, 320), rows=2), (50, 32)
    noise = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    images = {f"camera {name}": frames for name, frames in fields.pop("images").items()}
    return {**fields, **images, "noise": noise}


def inputs(folder, rows):
    stored = {key: value[:rows] for key, value in np.load(folder / "build.npz").items()}
    images = {key.split()[1]: value for key, value in stored.items() if key.startswith("camera")}
    return {
        "state": stored["state"],
        "images": images,
        "prompt": stored["prompt"].tolist(),
    }, stored["noise"]


def measure(sample, folder):
    found = {}
    for N in DEPTHS:  # the first call is also the warm-up
        fields, noise = inputs(folder, rows=2 if N == 1 else 1)
        found[f"actions {N}"], found[f"seconds {N}"] = timed(lambda: sample(fields, N, noise))  # noqa: B023
    return found


def run_stock(kind, folder):
    import torch  # noqa: F401  both sides are timed from here

    def load():
        import stock

        return stock.Stock(folder / "model", tiny=False)

    reference, seconds = timed(load)
    found = {"load": seconds, "peak": peak_bytes(), **measure(reference.sample, folder)}
    if kind == "groot":
        reference.policy.config.use_bf16 = True
    else:  # what its constructor does for dtype="bfloat16"
        reference.policy.model.paligemma_with_expert.to_bfloat16_for_selected_params("bfloat16")
    fields, noise = inputs(folder, rows=1)
    return found | {"bf16": reference.sample(fields, BF16_N, noise)}


def load_ours(folder, dtype):
    import torch  # noqa: F401

    import vlatune

    policy, seconds = timed(lambda: vlatune.load(folder / "model", "cpu", dtype))
    used = sum(weight.nbytes for weight in policy.network.parameters())

    def sample(fields, N, noise=None, **options):
        return policy.sample(vlatune.Observation(**fields), N, noise=noise, **options)

    return policy, sample, {"load": seconds, "peak": peak_bytes(), "used": used}


def run_ours(kind, folder):
    policy, sample, found = load_ours(folder, "fp32")
    found |= measure(sample, folder)
    prefixes, encode = [], policy.network.encode_prefix
    policy.network.encode_prefix = lambda *a: prefixes.append(len(a[0])) or encode(*a)
    _, seconds = timed(lambda: sample(inputs(folder, rows=1)[0], 1, samples=32))
    return found | {"32 samples": seconds, "prefixes": sum(prefixes)}


def run_ours_bf16(kind, folder):
    _, sample, found = load_ours(folder, "bf16")
    fields, noise = inputs(folder, rows=1)
    return found | {"bf16": sample(fields, BF16_N, noise)}


STAGES = {"build": build, "stock": run_stock, "fp32": run_ours, "bf16": run_ours_bf16}


def report(stock, fp32, bf16):
    errors = [np.abs(fp32[f"actions {N}"] - stock[f"actions {N}"]).max() for N in DEPTHS]
    for N, error in zip(DEPTHS, errors, strict=True):
        ours, theirs = fp32[f"seconds {N}"], stock[f"seconds {N}"]
        speed = f"{ours:.1f} s, stock {theirs:.1f} s, {theirs / ours:.2f} times faster"
        print(
            f"N={N}: largest difference {error:.1e}; {'a cold batch of two' if N == 1 else speed}"
        )
    # Without the gripper: GR00T's is a sign, and one flip would outweigh everything else.
    exact = stock[f"actions {BF16_N}"]
    ours, theirs = (np.abs(run["bf16"] - exact)[..., :6].mean() for run in (bf16, stock))
    print(f"bf16, mean difference from fp32: {ours:.2e}, stock {theirs:.2e}")
    print(f"32 samples at N=1: {fp32['32 samples']:.1f} s, with {fp32['prefixes']} prefix")
    print(f"loading stock: {stock['load']:.1f} s, peak {stock['peak'] / 1e9:.1f} GB")
    for name, run in {"fp32": fp32, "bf16": bf16}.items():
        memory = (
            f"peak {run['peak'] / 1e9:.2f} GB, {run['peak'] / run['used']:.2f} times the weights"
        )
        print(f"loading in {name}: {run['load']:.1f} s, {memory}")
    return max(errors) < 1e-4


def main(kind, root, phase_setting=None):
    folder = Path(root, kind).absolute()
    if phase_setting:
        folder.mkdir(parents=True, exist_ok=True)
        np.savez(folder / phase_setting, **STAGES[phase_setting](kind, folder))
        return
    for phase_setting in STAGES:
        if not (folder / f"{phase_setting}.npz").exists():
            subprocess.run(
                [sys.executable, __file__, kind, root, phase_setting], check=True, stdout=sys.stderr
            )
    sys.exit(
        not report(
            *(
                np.load(folder / f"{phase_setting}.npz")
                for phase_setting in ("stock", "fp32", "bf16")
            )
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

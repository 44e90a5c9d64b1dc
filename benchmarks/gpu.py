"""Benchmark vlatune beside lerobot and realtime-vla on a GPU, within ten minutes.

python benchmarks/gpu.py FOLDER [--models pi0,pi05,groot] [--realtime-vla CHECKOUT]
python benchmarks/gpu.py FOLDER --models smolvla       SmolVLA has a run of its own
python benchmarks/gpu.py FOLDER --tiny --device cpu    tries the script itself

FOLDER keeps the full-size random checkpoints, 24 GB in all, and gets gpu.json. The command exits 1
if a required figure is missed. Those figures are for an H100.

Each engine has a process of its own. They all load and compile side by side, and while one is being
timed the others are suspended.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import gpu_jobs

QUIET = "quiet"  # a job asks for the machine to itself, and gives it back with its next message
LIMITS_MS = {
    ("pi0", 10): 12,
    ("pi05", 10): 12,
    ("pi0", 2): 8,
    ("pi05", 2): 8,
    ("groot", 4): 10,
    ("smolvla", 10): 6,
}
SPEED_UP = 1.5  # over realtime-vla
REALTIME_VLA_MODELS = ("pi0", "pi05")
SMOLVLA_SPEED_UP = 5  # over stock lerobot, which does not compile by default
OBSERVATIONS_PER_SECOND = 170
FIRST_ACTION_S = 60
SWEEP_SHARE = 0.8
TAIL = 1.2  # p99 over p50


def work(pipe, job, arguments):
    """Run one job in this process, and send its findings through the pipe."""
    os.setpgrp()  # so that its compilers and simulators are suspended with it
    os.dup2(2, 1)

    @contextlib.contextmanager
    def alone():
        """Have all other jobs suspended within this block."""
        pipe.send(QUIET)
        pipe.recv()
        try:
            yield
        finally:
            pipe.send({})

    try:
        for finding in job(alone, *arguments):
            pipe.send(finding)
    except Exception as error:
        traceback.print_exc()
        pipe.send({"failures": {"job": f"{job.__name__} {arguments[1:]}", "error": repr(error)}})


def run_side_by_side(queues, results, deadline):
    """Run the queues in parallel, and each one's jobs in turn. Add the findings to `results`."""
    spawn = multiprocessing.get_context("spawn")
    running = {}

    def start_next(queue):
        """Start the queue's next job in a new process, if it has one."""
        if queue:
            parent_end, child_end = spawn.Pipe()
            job, *arguments = queue.pop(0)
            process = spawn.Process(target=work, args=(child_end, job, arguments))
            process.name = f"{job.__name__} {arguments[1:]}"
            process.start()
            running[parent_end] = process, queue

    def seconds_left():
        return max(deadline - time.monotonic(), 0)

    def signal_jobs(number, but=None):
        for pipe, (process, _) in running.items():
            if pipe is not but:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, number)

    try:
        for queue in queues:
            start_next(queue)
        while running:
            ready = wait(list(running), seconds_left())
            if not ready:
                break
            pipe = ready[0]
            try:
                message = pipe.recv()
                if message == QUIET:
                    signal_jobs(signal.SIGSTOP, but=pipe)
                    pipe.send(None)
                    if not pipe.poll(seconds_left()):
                        break
                    message = pipe.recv()
            except EOFError:
                process, queue = running.pop(pipe)
                process.join()
                message = {}
                if process.exitcode:
                    message = {"failures": {"job": process.name, "error": process.exitcode}}
                start_next(queue)
            signal_jobs(signal.SIGCONT)
            for kind, entry in message.items():
                results.setdefault(kind, []).append(entry)
                print(kind, json.dumps(entry), file=sys.stderr, flush=True)
        for process, _ in running.values():
            results.setdefault("failures", []).append({"job": process.name, "error": "out of time"})
    finally:
        signal_jobs(signal.SIGKILL)


def requirements(results, models):
    """Yield (name, measured value or None, lowest, highest) for each required figure."""

    def find(kind, key, **wanted):
        entries = [entry for entry in results.get(kind, []) if wanted.items() <= entry.items()]
        return entries[0][key] if entries else None

    def ratio(top, bottom):
        return None if None in (top, bottom) else top / bottom

    def ms(model, N, engine="vlatune", batch=1, key="p50_ms"):
        return find("rows", key, model=model, engine=engine, N=N, batch=batch)

    for (model, N), limit in LIMITS_MS.items():
        if model in models:
            yield f"{model}, N={N}: p50 in ms", ms(model, N), 0, limit
            tail = ratio(ms(model, N, key="p99_ms"), ms(model, N))
            yield f"{model}, N={N}: p99 over p50", tail, 0, TAIL
    for model in models:
        if model in REALTIME_VLA_MODELS and results["has_realtime_vla"]:
            gain = ratio(ms(model, 10, "realtime-vla"), ms(model, 10))
            yield f"{model}: speed-up over realtime-vla", gain, SPEED_UP, float("inf")
        errors = (find("errors", "mean", model=model, engine=e) for e in ("vlatune", "lerobot"))
        yield f"{model}: bf16 error over lerobot's", ratio(*errors), 0, 1
        seconds = find("starts", "seconds", model=model)
        yield f"{model}: seconds to the first action", seconds, 0, FIRST_ACTION_S
    if "smolvla" in models:
        gain = ratio(ms("smolvla", 10, "lerobot"), ms("smolvla", 10))
        yield "smolvla: speed-up over lerobot", gain, SMOLVLA_SPEED_UP, float("inf")
    if "pi05" in models:
        rate = ratio(32_000, ms("pi05", 10, batch=32))
        yield "pi05, batch 32: observations/s", rate, OBSERVATIONS_PER_SECOND, float("inf")
        share = ratio(find("sweeps", "observations_per_second"), rate)
        yield "pi05 on LIBERO: share of that rate", share, SWEEP_SHARE, float("inf")


def main():
    """Run every job, print the figures and write gpu.json."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda name: Path(name).absolute())
    parser.add_argument("--models", default="pi0,pi05,groot")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--realtime-vla", help="a checkout of it")
    parser.add_argument("--compile-mode", default="reduce-overhead", help="for lerobot")
    parser.add_argument("--seconds", type=float, default=570, help="what is left then is dropped")
    parser.add_argument("--tiny", action="store_true")
    options = parser.parse_args()
    models = options.models.split(",")
    deadline = time.monotonic() + options.seconds
    results = {"rows": [], "has_realtime_vla": bool(options.realtime_vla)}

    run_side_by_side([[(gpu_jobs.save, options, model)] for model in models], results, deadline)
    vlatune_jobs = [(gpu_jobs.vlatune_engine, options, model) for model in models]
    if "pi05" in models:
        vlatune_jobs.append((gpu_jobs.libero_sweep, options, "pi05"))
    peers = [[(gpu_jobs.lerobot_engine, options, model)] for model in models]
    if options.realtime_vla:
        shared_models = [model for model in models if model in REALTIME_VLA_MODELS]
        peers.append([(gpu_jobs.realtime_vla, options, model) for model in shared_models])
    precision_jobs = [(gpu_jobs.other_precisions, options, model) for model in models]
    run_side_by_side([vlatune_jobs, precision_jobs, *peers], results, deadline)

    results["errors"] = list(gpu_jobs.errors(options.folder, models))
    results["device"] = results.pop("devices", [None])[0]
    for row in sorted(results["rows"], key=lambda row: (row["model"], row["engine"])):
        name = "{model}, {engine}, N={N}, batch {batch}".format(**row)
        print(f"{name:<44}p50 {row['p50_ms']:8.2f} ms   p99 {row['p99_ms']:8.2f} ms")
    results["missed"] = []
    for name, value, lowest, highest in requirements(results, models):
        is_met = value is not None and lowest <= value <= highest
        if not is_met:
            results["missed"].append(name)
        shown = "not measured" if value is None else f"{value:.2f}"
        print(f"{name:<44}{shown:>12}   {'met' if is_met else 'MISSED'}")
    for failure in results.get("failures", []):
        print("Not finished: {job}: {error}".format(**failure))
    (options.folder / "gpu.json").write_text(json.dumps(results, indent=1) + "\n")
    sys.exit(bool(results["missed"]))


if __name__ == "__main__":
    main()

"""The real franky client against franky-sim. libfranka's ports are fixed, so these share a file."""

import contextlib
import functools
import json
import os
import pty
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import mujoco
import numpy as np
import psutil
import pytest
from franka_dense import fr3
from helpers import COMMAND, stored_episodes, wait_for

import vlatune
from vlatune.commands.video import VideoOptions, make_videos

POLICIES = Path(__file__).with_name("arm_policies.py")
LOCKSTEP = Path(__file__).with_name("lockstep")
ROBOT = """
model = "fr3"
rate_hz = 5
home = [0.1, 0.0, 0.0, -1.6, 0.0, 1.6, 0.8]
workspace = { low = [0.1, -0.7, 0.05], high = [0.85, 0.7, 0.9] }
actions = "joint_velocity"
clearance = 0.06
"""
SERVE = ("serve", "--robot", "arm.toml", "--sim", "--s", 2, "--trace", "trace.jsonl", "--json")


@functools.cache
def only_loopback():
    """libfranka and the simulator open UDP ports on every interface."""
    prefix = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    works = shutil.which("unshare") and not subprocess.run([*prefix, "true"]).returncode
    return prefix if works else []


@contextlib.contextmanager
def running(*arguments, **streams):
    command = [*only_loopback(), *COMMAND, *map(str, arguments)]
    streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.PIPE} | streams
    paths = os.pathsep.join([str(LOCKSTEP), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = os.environ | {"PYTHONPATH": paths}
    process = psutil.Popen(command, stdout=subprocess.PIPE, text=True, env=env, **streams)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for one in (*process.children(recursive=True), process):
                one.kill()
        process.communicate()


def trace():
    lines = Path("trace.jsonl").read_text().split("\n")[:-1] if Path("trace.jsonl").exists() else []
    return list(map(json.loads, lines))


def test_the_shipped_policy_brings_the_arm_to_its_goal():
    options = "--model franka-reach --robot franka-reach --sim --s 4 --delay 3 --K 4 --json"
    with running("serve", *options.split(), "--trace", "trace.jsonl") as process:
        output, log = process.communicate(timeout=200)
    assert process.returncode == 0, log
    assert json.loads(output)["episodes"][0]["ending"] == "The arm reached its goal."
    model = fr3().compile()
    data = mujoco.MjData(model)
    data.qpos[:7] = trace()[-1]["joints"]
    mujoco.mj_kinematics(model, data)
    assert np.linalg.norm(data.site("tip").xpos - [0.45, 0.25, 0.3]) < 0.03  # a tick earlier


def test_a_shadow_says_what_it_would_do_and_moves_nothing():
    Path("arm.toml").write_text(ROBOT + "trial_s = 1.2")
    with running(*SERVE, "--model", f"{POLICIES}:Sway", "--shadow", "--delay", 2) as process:
        _, log = process.communicate(timeout=200)
    assert log.count("The arm would move by") == 2
    assert "gripper closed" in log
    assert [line["event"] for line in trace()] == ["would move"] * 6
    assert np.ptp([line["joints"] for line in trace()], axis=0).max() < 1e-3


def test_a_gripper_that_changes_its_mind_at_every_tick_never_holds_up_the_arm():
    Path("arm.toml").write_text(ROBOT + "trial_s = 3")
    with running(*SERVE, "--model", f"{POLICIES}:Fidgeting") as process:
        output, log = process.communicate(timeout=200)
    assert process.returncode == 0, log
    assert json.loads(output)["episodes"][0]["ticks"] == 15
    assert [line["target"][7] for line in trace()[-15:]] == [1, 0] * 7 + [1]


def camera(path):
    """A video stream."""
    os.mkfifo(path)
    generator = np.random.default_rng(0)

    def film():
        with contextlib.suppress(BrokenPipeError), open(path, "wb", buffering=0) as stream:  # noqa: PTH123
            stream.write(b"YUV4MPEG2 W64 H64 F30:1 C444\n")
            while True:
                stream.write(b"FRAME\n" + generator.bytes(64 * 64 * 3))
                time.sleep(1 / 30)

    threading.Thread(target=film, daemon=True).start()


# The faults that need a real process. Watchdogs that use a clock are in test_franka_driver.py.
FAULTS = {
    # The arm and the hand have a link each, and either may be the first to show that it is dead.
    "the simulator is killed": "clock has stopped|link to the arm is lost|gripper has failed",
    "the policy is killed": "policy's process has gone",
    "the policy gives NaN": "NaN|process has gone",
    "Ctrl-C": "policy's process has gone",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_ends_the_motion_commands_within_three_ticks(fault):
    Path("arm.toml").write_text(ROBOT + 'cameras.wrist.opencv = "wrist.y4m"')
    camera("wrist.y4m")
    with running(*SERVE, "--model", f"{POLICIES}:Watching") as process:
        # The policy's own targets shut the gripper; those of the way home do not.
        wait_for(lambda: process.poll() or sum(m.get("target", [0])[-1] for m in trace()) >= 3)
        assert process.poll() is None, process.stderr.read()
        control, simulator = process.children(recursive=True)
        {
            "the simulator is killed": simulator.kill,
            "the policy is killed": process.kill,
            "the policy gives NaN": Path("nan").touch,
            "Ctrl-C": lambda: process.send_signal(signal.SIGINT),
        }[fault]()
        sent = len(trace())
        wait_for(lambda: trace()[-1]["event"].startswith("stop"))
        wait_for(lambda: not any(map(is_alive, (control, simulator))))
        status = process.wait(60)
    *moves, last = trace()
    assert len(moves) - sent <= 3
    assert any(cause in last["event"] for cause in FAULTS[fault].split("|")), last
    assert status in {"Ctrl-C": [130]}.get(fault, [1, -signal.SIGKILL])


def test_the_enter_after_a_stop_key_on_a_pipe_does_not_arm_again():
    Path("arm.toml").write_text(ROBOT)
    command = ["grid", "--model", f"{POLICIES}:Sway", "--env", "franka", "--robot", "arm.toml"]
    command += ["--sim", "--s", 2, "--N", 1, "--delay", 1, "--episodes", 1, "--out", "run"]
    with running(*command, stdin=subprocess.PIPE) as process:

        def answer(text):
            question = next(line for line in process.stderr if "Enter:" in line or "home." in line)
            os.write(process.stdin.fileno(), text.encode())
            return question

        assert "thresholds are 20 Nm and 30 N" in answer("\n")
        wait_for(lambda: Path("lockstep").read_bytes()[0])  # it is on its way home
        os.write(process.stdin.fileno(), b"x\n")
        assert "The operator halted it" in answer("")
        assert "Enter: arm" in answer("q\n")
        assert "Enter:" not in process.stderr.read()
        assert process.wait() == 130


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def operate(script, name="grid", *more):
    """Answer each question from `script`. Gives what the operator saw."""
    command = [name, "--model", f"{POLICIES}:Sway", "--env", "franka", "--robot", "arm.toml"]
    command += ["--sim", "--s", "1,2", "--N", 1, "--delay", 1, "--episodes", 2, "--out", "run"]
    keyboard, terminal = pty.openpty()
    seen, keys = [], iter(script)
    with running(*command, *more, "--json", stdin=terminal) as process:
        for line in process.stderr:
            seen.append(line)
            if "Enter:" in line or "s: success" in line:
                os.write(keyboard, next(keys).encode())
        output = process.stdout.read()
        assert next(keys, None) is None, seen
        return process.wait(), output, seen


def test_an_operator_runs_a_grid_with_a_void_an_undo_and_a_break():
    Path("arm.toml").write_text(ROBOT + "trial_s = 0.6")
    status, _, seen = operate("\n\ns" "\n\nv" "\n\ns" "u" "\n\nf" "q")  # fmt: skip
    assert status == 130
    first = stored_episodes("run")
    assert [row[2] for row in first] == [0, 0]  # both cells meet a start before the next is set up
    assert sorted(row[3] for row in first) == [0, 1]
    blind = seen[next(n for n, line in enumerate(seen) if "Enter:" in line) :]
    assert not any("s=" in line for line in blind)

    status, output, seen = operate("\n\ns" "\n\ns" "\n")  # fmt: skip
    assert status == 0, seen
    assert set(first) < set(stored_episodes("run"))
    cells = json.loads(output)["cells"]
    assert [cell["episodes"] for cell in cells] == [2, 2]
    assert sum(cell["successes"] for cell in cells) == 3
    assert all(cell["counts"]["cycles"] and not cell["counts"]["watchdog stops"] for cell in cells)
    assert Path("run/report.html").exists()


def test_a_profile_from_the_arm_keeps_the_prompt_that_it_was_tuned_on():
    Path("arm.toml").write_text(
        ROBOT + 'trial_s = 0.2\ntasks = { cup = "lift it", door = "open it" }'
    )
    status, _, seen = operate(
        "\n\ns\n", "tune", "--s=2", "--tasks=door", "--budget=5", "--no-report"
    )
    assert status == 0, seen
    assert 'prompt = "open it"' in Path("run/tuned.toml").read_text()
    with pytest.raises(vlatune.InputError, match="cannot be replayed"):
        make_videos(VideoOptions.parse({"run": "run"}), print)


@pytest.mark.parametrize(
    ("more", "options", "message"),
    [
        ("", {"sim": None}, "no `address`, and there is no default"),
        ("", {"s": None}, "--s is required on a real robot"),
        ("", {"s": 8}, "blind for 1.80 s"),
        ("", {"model": f"{POLICIES}:Silent"}, "must state its action_meaning"),
        ("", {"model": "franka-reach"}, "does not fit franka"),
        ("", {"workers": 2}, "one arm"),
        ("floor = 0.6", {}, "cannot stand at `home`: the floor"),
        ("speed = 1.5", {}, "speed"),
        ("obstacles = [{ center = [1, 1, 1] }]", {}, "needs `size`"),
        ("adress = 1", {}, "address"),
    ],
)
def test_what_is_unsafe_is_refused_before_the_arm_is_contacted(more, options, message, monkeypatch):
    monkeypatch.delattr("vlatune.robot.process.start_python")
    Path("arm.toml").write_text(ROBOT + more)
    usual = {"model": f"{POLICIES}:Sway", "env": "franka", "robot": "arm.toml", "sim": True, "s": 2}
    with pytest.raises(vlatune.InputError, match=message):
        vlatune.grid(**usual | options)

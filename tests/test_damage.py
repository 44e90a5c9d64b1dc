"""A disk that fills, and a store that is damaged."""

import resource
import subprocess
from pathlib import Path

import pytest
from helpers import COMMAND, LINE, own, run_grid, stored_episodes

import vlatune
from vlatune.report.page import write_report

SWEEP = {"model": own("Gaussian"), "env": LINE, "s": 2, "N": 1, "workers": 1, "out": "run"}


def test_a_full_disk_loses_nothing_and_the_same_command_resumes():
    run_grid(**SWEEP, episodes=20)
    before = stored_episodes("run")
    done = subprocess.run(
        [*COMMAND, "grid", "--episodes=100", *(f"--{key}={v}" for key, v in SWEEP.items())],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "Cannot go on with run/run.sqlite" in done.stderr
    assert set(before) < set(stored_episodes("run"))
    run_grid(**SWEEP, episodes=100)
    run_grid(**SWEEP | {"out": "whole"}, episodes=100)
    assert stored_episodes("run") == stored_episodes("whole")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: bytes(100) + data[100:],
        lambda data: data[:-40_960] + bytes(40_960),
    ],
    ids=["cut short", "no header", "zeros"],
)
@pytest.mark.usefixtures("in_process_workers")
def test_a_damaged_store_is_named_and_left_as_it_is(damage):
    run_grid(**SWEEP, episodes=300)
    (file := Path("run/run.sqlite")).write_bytes(damaged := damage(file.read_bytes()))
    for command in (
        lambda: run_grid(**SWEEP, episodes=301),
        lambda: write_report([Path("run")]),
    ):
        with pytest.raises((vlatune.InputError, vlatune.RunError), match=r"run\.sqlite"):
            command()
        assert file.read_bytes() == damaged

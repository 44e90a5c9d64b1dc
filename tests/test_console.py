"""What every command does with its output, its log and its exit status."""

import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import run_cli_process

import vlatune
from vlatune.cli.console import command
from vlatune.errors import DEBUG_VARIABLE

NOISY_POLICY = """
import atexit, ctypes, os, torch, vlatune

print("from Python")
os.write(1, b"from the descriptor\\n")
ctypes.CDLL(None).puts(b"from C")
atexit.register(print, "from an exit handler")

class Noisy(vlatune.FlowBackend):
    spec = vlatune.PolicySpec(4, 1, s=2, N=1, state_dim=2)
    def encode(self, obs):
        return torch.tensor(obs.state)
    def velocity(self, context, x, t):
        return x
"""


@pytest.mark.unit
def test_only_the_result_reaches_standard_output_and_the_descriptor_is_restored(capfd):
    with command("") as output:
        os.write(1, b"chatter\n")
        logging.getLogger("vlatune").info("progress")
        print("result", file=output)
    os.write(1, b"afterward\n")
    assert capfd.readouterr() == ("result\nafterward\n", "chatter\nprogress\n")


@pytest.mark.unit
@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (vlatune.InputError("Fix s."), 2, "Error: Fix s."),
        (vlatune.RunError("It broke."), 1, "Error: It broke."),
        (KeyError("key"), 1, "--debug"),
        (KeyboardInterrupt(), 130, "Interrupted. Nothing was lost."),
    ],
)
def test_an_error_becomes_a_message_and_a_status(capfd, caplog, error, status, message):
    with pytest.raises(SystemExit) as stop, command("Nothing was lost."):
        raise error
    assert stop.value.code == status
    messages = capfd.readouterr().err
    assert message in messages
    assert "Traceback" not in messages

    logging.getLogger("vlatune").warning("afterward")
    assert caplog.messages == ["afterward"]
    assert capfd.readouterr().err == ""


@pytest.mark.unit
def test_debug_lasts_for_one_command(capfd, monkeypatch):
    monkeypatch.setenv(DEBUG_VARIABLE, "1")  # as --debug does
    has_traceback = []
    for _ in range(2):
        with pytest.raises(SystemExit), command(""):
            raise vlatune.RunError("It broke.")
        has_traceback.append("Traceback" in capfd.readouterr().err)
    assert has_traceback == [True, False]


def test_json_stays_alone_on_standard_output_until_the_process_has_ended():
    Path("noisy.py").write_text(NOISY_POLICY)
    options = ["--model", "noisy.py:Noisy", "--seconds", 0, "--json"]
    done = run_cli_process("bench", *options, PYTHONUNBUFFERED="")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["rows"]
    for source in ("Python", "the descriptor", "C", "an exit handler"):
        assert f"from {source}\n" in done.stderr


def test_the_installed_command_runs():
    script = Path(sys.executable).with_name("vlatune")
    done = subprocess.run([script, "--version"], capture_output=True, text=True, check=True)
    assert done.stdout.startswith("vlatune 0.")


@pytest.mark.unit
def test_a_unit_test_cannot_start_a_process():
    with pytest.raises(pytest.fail.Exception, match="may not start a process"):
        run_cli_process("--version")

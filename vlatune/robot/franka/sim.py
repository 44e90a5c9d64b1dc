"""Run franky-sim, a simulated FR3 that speaks libfranka's real protocol, on loopback."""

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from vlatune.errors import InputError, RunError
from vlatune.plugins import require_package

ADDRESS = "127.0.0.1"
PORT = 1337  # libfranka's port is fixed
READY = "Press Ctrl+C"  # how the line begins that franky-sim prints once it has started


@contextlib.contextmanager
def run_simulator() -> Iterator[str]:
    """Start franky-sim, yield its address, and kill it when the block ends."""
    require_package("franky-sim", "--sim", "franka")
    try:
        socket.create_server((ADDRESS, PORT)).close()
    except OSError:  # whatever holds the port could be a tunnel to a real arm
        raise InputError(
            f"Something else listens on {ADDRESS}:{PORT}, which --sim needs."
        ) from None
    script = "from franky_sim.run_server import main; main()"
    command = [sys.executable, "-uc", script, "-s", "mujoco", "--hostname", ADDRESS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not any(line.startswith(READY) for line in process.stdout or ()):
                raise RunError("franky-sim did not start. Its own messages are above.")
            time.sleep(0.2)  # it prints that line just before its loop begins
            yield ADDRESS
        finally:
            process.kill()

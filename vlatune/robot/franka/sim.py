"""franky-sim on loopback, which a real libfranka client drives over the real protocol."""

import contextlib
import socket
import subprocess
import sys
import time
from collections.abc import Iterator

from vlatune.errors import InputError, RunError
from vlatune.plugins import require_package

ADDRESS, PORT = "127.0.0.1", 1337  # libfranka's port is fixed
READY = "Press Ctrl+C"


@contextlib.contextmanager
def started() -> Iterator[str]:
    """Yields its address."""
    require_package("franky-sim", "--sim", "franka")
    try:
        socket.create_server((ADDRESS, PORT)).close()
    except OSError:  # it could even be a tunnel to a real arm
        raise InputError(
            f"Something else listens on {ADDRESS}:{PORT}, which --sim needs."
        ) from None
    script = "from franky_sim.run_server import main; main()"
    command = [sys.executable, "-uc", script, "-s", "mujoco", "--hostname", ADDRESS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            if not any(line.startswith(READY) for line in process.stdout or ()):
                raise RunError("franky-sim did not start. Its own messages are above.")
            time.sleep(0.2)  # it says so just before its loop begins
            yield ADDRESS
        finally:
            process.kill()

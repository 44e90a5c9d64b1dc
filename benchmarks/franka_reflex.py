"""Trip a reflex and recover from it, against franka-sim, which enforces the arm's limits.

python -m venv sim && sim/bin/pip install franka-sim==1.1.7
unshare -rn sh -c 'ip link set lo up && python benchmarks/franka_reflex.py sim/bin/python'

franka-sim feels no contact, so a signal makes it latch a collision reflex in mid-motion.
"""

import json
import os
import pty
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from franka_dense import ASSETS, fr3

from vlatune.config import shipped_files

SERVER = """
import signal
from franka_sim.franka_sim_server import FrankaSimServer
server = FrankaSimServer(host="127.0.0.1", enable_gripper=False, enforce_motion_limits=True)
signal.signal(signal.SIGUSR1, lambda *_: server._abort_with_error(7, "cartesian_reflex"))
server.start()
"""


def main(python, folder):
    """Act as the operator for two episodes, and trip a reflex during the first."""
    model = fr3()
    model.delete(model.body("hand"))
    model.meshdir = str(ASSETS / "meshes")
    (folder / "fr3.xml").write_text(model.to_xml())
    robot = folder / "arm.toml"
    trace = folder / "trace.jsonl"
    text = shipped_files("robots")["franka-reach"].read_text()
    robot.write_text(f'address = "127.0.0.1"\nrealtime = false\n{text}')
    environment = os.environ | {"FR3_MJCF": str(folder / "fr3.xml")}
    simulator = subprocess.Popen([python, "-c", SERVER], env=environment)
    keyboard, terminal = pty.openpty()
    options = f"--model franka-reach --s 4 --delay 2 --robot {robot} --trace {trace} --json"

    def commands():
        return len(trace.read_text().splitlines())

    try:
        time.sleep(3)
        command = [sys.executable, "-m", "vlatune", "serve", *options.split()]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, stdin=terminal, **pipes) as server:
            questions = 0
            for line in server.stderr:
                print(line, end="", flush=True)
                if "Enter:" not in line:
                    continue
                questions += 1
                if questions == 3:
                    before = commands()
                    time.sleep(2)
                    print(f"> commands in 2 s with no key: {commands() - before}")
                os.write(keyboard, b"\n" if questions < 5 else b"q")
                if questions == 2:
                    time.sleep(1)
                    simulator.send_signal(signal.SIGUSR1)
                    print("> reflex")
            print([episode["ending"] for episode in json.load(server.stdout)["episodes"]])
    finally:
        simulator.kill()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))

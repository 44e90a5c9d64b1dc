"""`--ray`, on a real two-node cluster on loopback."""

import contextlib
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from helpers import COMMAND, count_episodes, run_grid, stored_episodes, wait_for

import vlatune

SWEEP = {"s": "6,24", "N": "2,5", "episodes": 60}
HEAD, SECOND = "127.0.0.2", "127.0.0.3"  # Ray would swap 127.0.0.1 for the machine's own address
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
    "RAY_health_check_period_ms": "500",
    "RAY_health_check_initial_delay_ms": "500",
}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def kill_tree(root):
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
    root.wait()


@pytest.fixture
def cluster():
    """The address, and the second node's process."""
    pytest.importorskip("ray")
    port = free_port()
    start = [Path(sys.executable).with_name("ray"), "start", "--block", "--disable-usage-stats"]
    start += ["--num-cpus=1", "--object-store-memory=100000000"]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:

        def node(address, *arguments):
            variables = os.environ | SETTINGS | {"PYTHONUNBUFFERED": "1"}
            command = [*start, f"--node-ip-address={address}", *arguments]
            process = psutil.Popen(command, stdout=subprocess.PIPE, env=variables)
            stack.callback(process.stdout.close)
            stack.callback(kill_tree, process)
            assert any(b"Ray runtime started" in line for line in process.stdout)
            return process

        node(HEAD, "--head", f"--port={port}", "--include-dashboard=false", f"--temp-dir={folder}")
        yield f"{HEAD}:{port}", node(SECOND, f"--address={HEAD}:{port}")


@pytest.mark.skipif(not psutil.LINUX, reason="Ray has clusters of several nodes on Linux only")
def test_a_cluster_gives_the_local_results_even_if_a_node_is_killed(cluster):
    address, second_node = cluster
    expected = stored_episodes(run_grid(**SWEEP).run)

    def start(out):
        options = [f"--{key}={value}" for key, value in SWEEP.items()]
        command = [*COMMAND, "grid", *options, "--ray", address, "--out", out, "--no-report"]
        return psutil.Popen(command, stderr=subprocess.PIPE, text=True, env=os.environ | SETTINGS)

    driver = start("whole")
    messages = driver.communicate(timeout=300)[1]
    assert (driver.returncode, "on 2 nodes, with 2 replicas" in messages) == (0, True), messages
    assert stored_episodes("whole") == expected

    driver = start("maimed")
    wait_for(lambda: count_episodes("maimed"))
    descendants = second_node.children(recursive=True)
    simulators = [p for p in descendants if "vlatune.workers.process_main" in p.cmdline()]
    assert len(simulators) == 1
    assert not any("libtorch" in part.path for part in simulators[0].parent().memory_maps())
    kill_tree(second_node)
    messages = driver.communicate(timeout=300)[1]
    assert (driver.returncode, "The others take its episodes" in messages) == (0, True), messages
    assert stored_episodes("maimed") == expected


@pytest.mark.parametrize("address", ["127.0.0.1:{}", "nonsense"])
def test_an_address_without_a_cluster_is_refused_at_once(address):
    pytest.importorskip("ray")
    with pytest.raises(vlatune.InputError, match="No Ray cluster answers"):
        run_grid(ray=address.format(free_port()))
    assert not list(Path().iterdir())

"""The server keeps a client that is busy starting its simulator, and drops one that is gone.

The server runs in this process, on an event loop whose clock the tests move forward.
"""

import asyncio
import contextlib
import ctypes
import socket
import struct
import sys

import numpy as np
import pytest
from helpers import own
from openpi_client import msgpack_numpy
from websockets import InvalidStatus
from websockets.asyncio.client import connect

from vlatune.serve import websocket
from vlatune.serve.deployment import deploy
from vlatune.serve.options import ServeOptions
from vlatune.serve.service import Service

pytestmark = pytest.mark.unit

SO_ATTACH_FILTER = 26
BPF_RETURN = 6


class SkippingLoop(asyncio.SelectorEventLoop):
    skipped_s = 0

    def time(self):
        return super().time() + self.skipped_s

    async def skip(self, seconds):
        """Move the clock forward in steps, and let the timers that come due run."""
        for _ in range(0, seconds, 5):
            self.skipped_s += 5
            for _ in range(10):
                await asyncio.sleep(0)


@pytest.fixture
def run_with_server(monkeypatch):
    """Return a function that runs `scenario(address)` against a server with one place."""
    monkeypatch.setattr(websocket, "MAX_CLIENTS", 1)
    options = ServeOptions.parse({"model": own("Gaussian")})
    service = Service(deploy(options), options, None, None)

    async def serve(scenario):
        with socket.create_server(("127.0.0.1", 0)) as server_socket:
            async with websocket.WebsocketEndpoint(service).listen(server_socket):
                await scenario(f"ws://127.0.0.1:{server_socket.getsockname()[1]}")

    with contextlib.closing(service.engine), asyncio.Runner(loop_factory=SkippingLoop) as runner:
        yield lambda scenario: runner.run(serve(scenario))


async def connect_and_fall_silent(address):
    client = await connect(address, proxy=None, ping_interval=None)
    await client.recv()
    client.transport.pause_reading()  # so it answers no ping
    return client


async def has_room(address):
    try:
        async with connect(address, proxy=None):
            return True
    except InvalidStatus:
        return False


@pytest.mark.parametrize("seconds", [95, 20 * 60])
def test_a_client_that_answers_no_ping_while_its_simulator_starts_is_kept(run_with_server, seconds):
    async def scenario(address):
        client = await connect_and_fall_silent(address)
        await asyncio.get_running_loop().skip(seconds)
        client.transport.resume_reading()
        async with client:
            await client.send(msgpack_numpy.packb({"state": np.zeros(1)}))
            assert msgpack_numpy.unpackb(await client.recv())["actions"].shape == (4, 1)

    run_with_server(scenario)


def test_a_client_that_hangs_for_good_gives_up_its_place(run_with_server):
    async def scenario(address):
        client = await connect_and_fall_silent(address)
        assert not await has_room(address)
        await asyncio.get_running_loop().skip(31 * 60)
        assert await has_room(address)
        client.transport.abort()

    run_with_server(scenario)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has TCP_USER_TIMEOUT")
def test_a_client_whose_machine_is_gone_gives_up_its_place_sooner(run_with_server, monkeypatch):
    monkeypatch.setattr(websocket, "PING_INTERVAL_S", 1)  # the kernel's clock cannot be moved
    monkeypatch.setattr(websocket, "SECONDS_TO_ACKNOWLEDGE", 1)

    async def scenario(address):
        client = await connect_and_fall_silent(address)
        assert not await has_room(address)
        # This filter discards every packet for the client's socket, as if its cable were pulled.
        keep_no_bytes = ctypes.create_string_buffer(struct.pack("HBBI", BPF_RETURN, 0, 0, 0))
        program = struct.pack("HP", 1, ctypes.addressof(keep_no_bytes))
        client_socket = client.transport.get_extra_info("socket")
        client_socket.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER, program)
        async with asyncio.timeout(120):  # the limit only turns a hang into a failure
            while not await has_room(address):
                await asyncio.sleep(0.1)
        client.transport.abort()

    run_with_server(scenario)

"""Serve GR00T's ZeroMQ protocol.

Its clients use REQ sockets. The server uses a ROUTER socket in place of REP, so that it can work
on several clients' requests at once and batch them.
"""

import asyncio
from collections.abc import Mapping
from typing import Any

import zmq
import zmq.asyncio

from vlatune.errors import InputError
from vlatune.serve.service import RefusedError, Service
from vlatune.wire import codecs, groot
from vlatune.wire.fields import require_map

MAX_QUEUED_PER_CLIENT = 4  # messages in each direction; a REQ socket never has more than one
CLOSE_TIMEOUT_MS = 1000  # how long closing waits for unsent replies


def bind(context: zmq.asyncio.Context, host: str, port: int) -> zmq.asyncio.Socket:
    """Return a ROUTER socket bound to `host` and `port`. An IPv6 host must be in brackets."""
    router = context.socket(zmq.ROUTER)
    router.maxmsgsize = codecs.MAX_MESSAGE_BYTES
    router.ipv6 = "[" in host
    router.linger = CLOSE_TIMEOUT_MS
    router.rcvhwm = MAX_QUEUED_PER_CLIENT
    router.sndhwm = MAX_QUEUED_PER_CLIENT
    try:
        router.bind(f"tcp://{host}:{port}")
    except zmq.ZMQError:
        router.close()
        raise
    return router


class ZeroMqEndpoint:
    """Answers the requests that arrive on a ROUTER socket.

    The reply to "ping" includes `websocket_port`, so that a vlatune client can switch to that.
    """

    def __init__(self, service: Service, router: zmq.asyncio.Socket, websocket_port: int) -> None:
        self._service = service
        self._router = router
        self._websocket_port = websocket_port
        # The event loop holds only weak references to its tasks, so this set keeps them alive.
        self._tasks: set[asyncio.Task[None]] = set()

    async def listen(self) -> None:
        """Answer each request in a task of its own, until canceled."""
        while True:
            *envelope, data = await self._router.recv_multipart()
            task = asyncio.create_task(self._answer(envelope, data))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            # Let other tasks run. Receiving a message that is already waiting does not yield.
            await asyncio.sleep(0)

    async def _answer(self, envelope: list[bytes], data: bytes) -> None:
        """Send the reply, or the refusal, to the client that `envelope` identifies."""
        with self._service.count_in_flight():
            try:
                reply = await self._service.reply_or_refuse("groot", self._reply(data))
            except RefusedError as refusal:
                reply = codecs.pack({"error": str(refusal)})
            await self._router.send_multipart([*envelope, reply])

    async def _reply(self, data: bytes) -> bytes:
        """Decode one request, run it, and return the reply in the request's array format."""
        service = self._service
        unpacked, codec = codecs.unpack(data)
        message = require_map(unpacked, "A request")
        if not service.is_authorized(message.get("api_token")):
            raise InputError("Unauthorized: send the server's API key as api_token.")
        if service.is_stopping:
            raise InputError("The server is stopping.")
        reply: Any
        match str(message.get("endpoint", "get_action")):
            case "get_action":
                reply = await self._get_action(require_map(message.get("data"), "data"))
            case "ping":
                reply = {"status": "ok", "s": service.s, "vlatune_port": self._websocket_port}
            case "reset":  # the server holds no episode state
                reply = {}
            case "get_modality_config":
                horizon = service.metadata["action_horizon"]
                reply = groot.modality_config(service.parser.policy, horizon)
            case unknown:
                raise InputError(
                    f"There is no endpoint {unknown!a:.40}. Choose from: get_action, ping, reset, "
                    "get_modality_config."
                )
        return codecs.pack(reply, codec or codecs.npy)

    async def _get_action(self, data: Mapping[Any, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Run the policy, and return the pair (actions, info) that GR00T's clients expect."""
        service = self._service
        fields = require_map(data.get("observation"), "observation")
        obs, is_flat = groot.read_observation(fields, service.parser)
        actions = await service.sample_for_stock(obs)
        groups = groot.groups_of(service.parser.policy)
        return groot.write_actions(actions, groups, is_flat), {"s": service.s}

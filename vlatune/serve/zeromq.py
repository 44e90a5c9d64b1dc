"""GR00T's protocol. Its clients' REQ sockets meet a ROUTER, so that their requests can overlap."""

import asyncio
from typing import Any

import zmq
import zmq.asyncio

from vlatune.errors import InputError
from vlatune.serve.service import RefusedError, Service
from vlatune.wire import codecs, groot
from vlatune.wire.fields import as_dict

MESSAGES_A_CLIENT = 4  # that wait in each direction; a REQ socket never has more than one


def bind(context: zmq.asyncio.Context, host: str, port: int) -> zmq.asyncio.Socket:
    router = context.socket(zmq.ROUTER)
    router.maxmsgsize, router.ipv6, router.linger = codecs.MAX_MESSAGE_BYTES, "[" in host, 1000
    router.rcvhwm = router.sndhwm = MESSAGES_A_CLIENT
    try:
        router.bind(f"tcp://{host}:{port}")
    except zmq.ZMQError:
        router.close()
        raise
    return router


class ZeroMqEndpoint:
    def __init__(self, service: Service, router: zmq.asyncio.Socket, websocket_port: int) -> None:
        self._service, self._router, self._websocket_port = service, router, websocket_port
        self._answering: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly

    async def listen(self) -> None:
        while True:
            *envelope, data = await self._router.recv_multipart()
            self._answering.add(task := asyncio.create_task(self._answer(envelope, data)))
            task.add_done_callback(self._answering.discard)
            await asyncio.sleep(0)  # a message that is already there would never yield the loop

    async def _answer(self, envelope: list[bytes], data: bytes) -> None:
        with self._service.busy():
            try:
                reply = await self._service.attempt("groot", self._reply(data))
            except RefusedError as refusal:
                reply = codecs.pack({"error": str(refusal)})
            await self._router.send_multipart([*envelope, reply])

    async def _reply(self, data: bytes) -> bytes:
        service, policy = self._service, self._service.reader.policy
        message, codec = codecs.unpack(data)
        if not service.admits(as_dict(message, "A request").get("api_token")):
            raise InputError("Unauthorized: send the server's API key as api_token.")
        if service.is_stopping:
            raise InputError("The server is stopping.")
        reply: Any
        match str(message.get("endpoint", "get_action")):
            case "get_action":
                fields = as_dict(
                    as_dict(message.get("data"), "data").get("observation"), "observation"
                )
                obs, is_flat = groot.read_observation(fields, service.reader)
                actions = await service.sample_for_stock(obs)
                reply = (
                    groot.write_actions(actions, groot.groups_of(policy), is_flat),
                    {"s": service.s},
                )
            case "ping":
                reply = {"status": "ok", "s": service.s, "vlatune_port": self._websocket_port}
            case "reset":
                reply = {}
            case "get_modality_config":
                reply = groot.modality_config(policy, service.metadata["action_horizon"])
            case other:
                raise InputError(
                    f"There is no endpoint {other!a:.40}. Choose from: get_action, ping, reset, "
                    "get_modality_config."
                )
        return codecs.pack(reply, codec or codecs.npy)

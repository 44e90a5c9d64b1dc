"""openpi's protocol, with /healthz and /metrics on the same port."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import time
from http import HTTPStatus
from typing import Any
from urllib.parse import urlsplit

from websockets import CloseCode, ConnectionClosed
from websockets.asyncio.server import ServerConnection, serve
from websockets.http11 import Request, Response

from vlatune.errors import InputError
from vlatune.serve.service import RefusedError, Service
from vlatune.wire import codecs, openpi
from vlatune.wire.fields import as_dict

MAX_CLIENTS = 128
SECONDS_TO_SEND = 30  # after which a client that does not read loses its place


class WebsocketEndpoint:
    def __init__(self, service: Service) -> None:
        self._service, self._clients = service, set[ServerConnection]()
        service.metrics.clients.set_function(self._clients.__len__)

    def listen(self, bound: socket.socket) -> Any:
        quiet = logging.Logger("websockets", logging.CRITICAL)  # it logs each broken handshake
        return serve(
            self._converse,
            sock=bound,
            process_request=self._screen,
            compression=None,
            max_size=codecs.MAX_MESSAGE_BYTES,
            max_queue=1,
            ping_timeout=60,
            close_timeout=2,
            server_header=None,
            logger=quiet,
        )

    def drop_stalled(self) -> None:
        """Closing politely would wait for them to read."""
        for connection in self._clients:
            if connection.transport.get_write_buffer_size():
                connection.transport.abort()

    def _screen(self, connection: ServerConnection, request: Request) -> Response | None:
        path, service = request.path.partition("?")[0], self._service
        if path == "/healthz" and not service.is_stopping:
            return connection.respond(HTTPStatus.OK, "OK\n")
        if not all(_is_own(origin, request) for origin in request.headers.get_all("Origin")):
            return connection.respond(HTTPStatus.FORBIDDEN, "Web pages may not connect.\n")
        keys = [value.partition(" ")[2] for value in request.headers.get_all("Authorization")]
        if not service.admits(next(iter(keys), None)):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send Authorization: Api-Key KEY\n")
        if path == "/metrics":
            return connection.respond(HTTPStatus.OK, service.metrics.exposition())
        if service.is_stopping or len(self._clients) >= MAX_CLIENTS:
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, "Stopping, or full.\n")
        return None

    async def _converse(self, connection: ServerConnection) -> None:
        service = self._service
        self._clients.add(connection)
        try:
            with contextlib.suppress(ConnectionClosed):
                await connection.send(codecs.pack(service.metadata))
                async for message in connection:
                    if service.is_stopping:
                        return
                    with service.busy():
                        await _send(
                            connection, await service.attempt("openpi", self._reply(message))
                        )
        except RefusedError as refusal:
            with contextlib.suppress(ConnectionClosed):
                await _send(connection, str(refusal))
                await connection.close(CloseCode.INTERNAL_ERROR)
        finally:
            self._clients.remove(connection)

    async def _reply(self, data: str | bytes) -> bytes:
        service, started = self._service, time.perf_counter()
        if isinstance(data, str):
            raise InputError("A request must be msgpack, in a binary frame.")
        message = as_dict(codecs.unpack(data)[0], "A request")
        if openpi.EXTENSION_KEY in message:
            fields = as_dict(message[openpi.EXTENSION_KEY], openpi.EXTENSION_KEY)
            chunks = await service.sample(openpi.read_request(fields, service.reader))
            whole = fields.get("normalised") is True
            return codecs.pack(chunks._asdict() if whole else {"actions": chunks.actions})
        obs = openpi.read_stock(message, service.reader)
        (actions,) = await service.sample_for_stock(obs, message.get(openpi.WHOLE_CHUNK) is True)
        timing = {"infer_ms": (time.perf_counter() - started) * 1000}
        reply = {"actions": actions, "policy_timing": timing, "server_timing": timing}
        return codecs.pack(reply | {"s": service.s})


async def _send(connection: ServerConnection, message: str | bytes) -> None:
    guard = asyncio.get_running_loop().call_later(SECONDS_TO_SEND, connection.transport.abort)
    try:
        await connection.send(message)
    finally:
        guard.cancel()


def _is_own(origin: str, request: Request) -> bool:
    """Some libraries send the server's own address. A page can claim that only under a name."""
    try:
        parts = urlsplit(origin)
        ipaddress.ip_address("::1" if parts.hostname == "localhost" else parts.hostname or "")
    except ValueError:
        return False
    return [parts.netloc] == request.headers.get_all("Host")

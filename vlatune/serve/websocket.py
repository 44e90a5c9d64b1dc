"""Serve openpi's websocket protocol, with HTTP's /healthz and /metrics on the same port."""

import asyncio
import contextlib
import ipaddress
import logging
import socket
import sys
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
from vlatune.wire.fields import require_map

MAX_CLIENTS = 128
SECONDS_TO_SEND = 30  # a client that takes longer to read a reply is disconnected
PING_INTERVAL_S = 20
# A Python client answers pings on a thread, which cannot run while a simulator that is starting
# holds the interpreter's lock. That can take many minutes.
SECONDS_TO_ANSWER_PING = 30 * 60
# The kernel of such a client still acknowledges packets. One that does not has lost its power or
# its network, and gives up its place much sooner.
SECONDS_TO_ACKNOWLEDGE = 60


class WebsocketEndpoint:
    """Accepts websocket connections, and answers each one's requests in order."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._clients: set[ServerConnection] = set()
        service.metrics.clients.set_function(self._clients.__len__)

    def listen(self, server_socket: socket.socket) -> Any:
        """Return an async context manager that serves on `server_socket` while it is entered."""
        _drop_unreachable_peers(server_socket)
        # The library's own logger would report every broken handshake.
        quiet_logger = logging.Logger("websockets", logging.CRITICAL)
        return serve(
            self._serve_client,
            sock=server_socket,
            process_request=self._handle_http,
            compression=None,
            max_size=codecs.MAX_MESSAGE_BYTES,
            max_queue=1,
            ping_interval=PING_INTERVAL_S,
            ping_timeout=SECONDS_TO_ANSWER_PING,
            close_timeout=2,
            server_header=None,
            logger=quiet_logger,
        )

    def drop_stalled_clients(self) -> None:
        """Abort the connections that have unsent data. A normal close would wait for it."""
        for connection in self._clients:
            if connection.transport.get_write_buffer_size():
                connection.transport.abort()

    def _handle_http(self, connection: ServerConnection, request: Request) -> Response | None:
        """Answer or refuse an HTTP request, or return None to let it become a websocket."""
        service = self._service
        path, _, _ = request.path.partition("?")
        if path == "/healthz" and not service.is_stopping:
            return connection.respond(HTTPStatus.OK, "OK\n")
        origins = request.headers.get_all("Origin")
        if not all(_is_allowed_origin(origin, request) for origin in origins):
            return connection.respond(HTTPStatus.FORBIDDEN, "Web pages may not connect.\n")
        if not service.is_authorized(_api_key(request)):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send Authorization: Api-Key KEY\n")
        if path == "/metrics":
            return connection.respond(HTTPStatus.OK, service.metrics.prometheus_text())
        if service.is_stopping or len(self._clients) >= MAX_CLIENTS:
            message = "The server is stopping, or has too many clients.\n"
            return connection.respond(HTTPStatus.SERVICE_UNAVAILABLE, message)
        return None

    async def _serve_client(self, connection: ServerConnection) -> None:
        """Send the metadata, and then answer requests until the connection closes.

        As in openpi, a refusal is sent as a text frame and ends the connection.
        """
        service = self._service
        self._clients.add(connection)
        try:
            with contextlib.suppress(ConnectionClosed):
                await connection.send(codecs.pack(service.metadata))
                async for message in connection:
                    if service.is_stopping:
                        return
                    with service.count_in_flight():
                        reply = await service.reply_or_refuse("openpi", self._reply(message))
                        await _send_with_timeout(connection, reply)
        except RefusedError as refusal:
            with contextlib.suppress(ConnectionClosed):
                await _send_with_timeout(connection, str(refusal))
                await connection.close(CloseCode.INTERNAL_ERROR)
        finally:
            self._clients.remove(connection)

    async def _reply(self, data: str | bytes) -> bytes:
        """Decode one request, run it, and return the serialized reply."""
        started = time.perf_counter()
        service = self._service
        if isinstance(data, str):
            raise InputError("A request must be msgpack, in a binary frame.")
        unpacked, _ = codecs.unpack(data)
        message = require_map(unpacked, "A request")

        if openpi.EXTENSION_KEY in message:  # vlatune's own client
            fields = require_map(message[openpi.EXTENSION_KEY], openpi.EXTENSION_KEY)
            chunks = await service.sample(openpi.read_request(fields, service.parser))
            reply = {"actions": chunks.actions}
            if fields.get("normalised") is True:
                reply["normalised"] = chunks.normalized
            return codecs.pack(reply)

        obs = openpi.read_stock(message, service.parser)
        wants_whole = message.get(openpi.WHOLE_CHUNK) is True
        (actions,) = await service.sample_for_stock(obs, wants_whole)
        timing = {"infer_ms": (time.perf_counter() - started) * 1000}
        return codecs.pack(
            {"actions": actions, "policy_timing": timing, "server_timing": timing, "s": service.s}
        )


def _drop_unreachable_peers(server_socket: socket.socket) -> None:
    """Have the kernel close each accepted connection whose peer stops acknowledging packets.

    Only Linux has these options. Elsewhere, the limit on answering a ping ends the connection.
    """
    if sys.platform == "linux":
        # Probe an idle connection, since no further ping is sent while one is unanswered.
        server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, PING_INTERVAL_S)
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, PING_INTERVAL_S)
        timeout_ms = SECONDS_TO_ACKNOWLEDGE * 1000
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)


async def _send_with_timeout(connection: ServerConnection, message: str | bytes) -> None:
    timer = asyncio.get_running_loop().call_later(SECONDS_TO_SEND, connection.transport.abort)
    try:
        await connection.send(message)
    finally:
        timer.cancel()


def _api_key(request: Request) -> str | None:
    """Return the key in "Authorization: <scheme> <key>". The scheme may be Api-Key or Bearer."""
    headers = request.headers.get_all("Authorization")
    if not headers:
        return None
    _, _, key = headers[0].partition(" ")
    return key


def _is_allowed_origin(origin: str, request: Request) -> bool:
    """Accept an Origin header only if it is an IP address or localhost, and equals Host.

    Browsers always send an Origin, so refusing it keeps web pages out. But some client libraries
    send the server's own address there. A web page can make its Origin equal Host only through a
    DNS name that it controls (DNS rebinding), so names are refused.
    """
    try:
        url = urlsplit(origin)
        if url.hostname != "localhost":
            ipaddress.ip_address(url.hostname or "")
    except ValueError:
        return False
    return request.headers.get_all("Host") == [url.netloc]

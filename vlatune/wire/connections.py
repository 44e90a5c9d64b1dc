"""A client's end of each protocol. Every wait has a deadline."""

import contextlib
import os
import socket
import struct
import weakref
from collections.abc import Iterator
from typing import Any

from vlatune.addresses import without_secrets
from vlatune.errors import InputError, RunError
from vlatune.wire import codecs

KEY_VARIABLE = "VLATUNE_API_KEY"
SECONDS_TO_CONNECT, SECONDS_TO_SEND = 10, 60


class Websocket:
    """To an openpi server, or to vlatune's."""

    def __init__(self, address: str, api_key: str | None = None) -> None:
        from websockets import InvalidURI
        from websockets.sync.client import connect
        from websockets.uri import parse_uri

        self.address = without_secrets(address)
        key = api_key or os.environ.get(KEY_VARIABLE)
        headers = {"Authorization": f"Api-Key {key}"} if key else None
        options: dict[str, Any] = {"compression": None, "proxy": None, "ping_interval": None}
        options |= {"open_timeout": SECONDS_TO_CONNECT, "close_timeout": 1, "max_size": 2**28}
        self._stack, self._is_sending = contextlib.ExitStack(), False
        weakref.finalize(self, self._stack.close)  # an open one would keep the process alive
        try:
            parse_uri(address)
        except (InvalidURI, ValueError):  # whose text would show the password
            raise InputError(
                f"{self.address} is not a websocket's address. Write it as ws://HOST:PORT."
            ) from None
        try:
            with self._failing():
                link = connect(address, additional_headers=headers, **options)
                self._socket = self._stack.enter_context(link)
                deadline = struct.pack("ll", SECONDS_TO_SEND, 0)
                self._socket.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, deadline)
                self.metadata = self._receive(SECONDS_TO_CONNECT)
        except RunError as error:
            raise InputError(
                f"{error} Check the address, that the server is ready, and ${KEY_VARIABLE}."
            ) from None

    def ask(self, packed: bytes, timeout_s: float) -> dict[Any, Any]:
        with self._failing():
            self._is_sending = True
            self._socket.send(packed)
            self._is_sending = False
            return self._receive(timeout_s)

    def close(self) -> None:
        if self._is_sending:  # a stalled send holds the lock that a polite goodbye needs
            with contextlib.suppress(OSError):
                self._socket.socket.shutdown(socket.SHUT_RDWR)
        self._stack.close()

    def _receive(self, timeout_s: float) -> dict[Any, Any]:
        reply = self._socket.recv(timeout_s)
        if isinstance(reply, str):
            last_line = reply.strip().rpartition("\n")[2]  # openpi sends a whole traceback
            raise RunError(f"The server at {self.address} refused: {last_line:.500}")
        return dict(codecs.unpack(reply)[0])

    @contextlib.contextmanager
    def _failing(self) -> Iterator[None]:
        """Any failure closes the connection: a late reply would answer the next request."""
        from websockets import WebSocketException

        try:
            yield
        except (OSError, TypeError, ValueError, WebSocketException, RunError) as error:
            self.close()
            if isinstance(error, RunError):
                raise
            cause = "no answer in time" if isinstance(error, TimeoutError) else error
            raise RunError(f"The connection to {self.address} failed: {cause}.") from None


class ZeroMq:
    """To a GR00T server."""

    def __init__(self, address: str) -> None:
        self.address = without_secrets(address)
        if self.address != address:
            raise InputError(
                f"GR00T's protocol takes no password in its address. Give {self.address}, and put "
                f"the token in ${KEY_VARIABLE}."
            )
        self._socket: Any = None

    def ask(
        self, endpoint: str, data: Any, timeout_s: float, codec: codecs.Codec = codecs.npy
    ) -> Any:
        import zmq

        request = {"endpoint": endpoint, "data": data, "api_token": os.environ.get(KEY_VARIABLE)}
        packed = codecs.pack({k: v for k, v in request.items() if v is not None}, codec)
        link: Any = self._socket
        try:
            if link is None:
                self._socket = link = zmq.Context.instance().socket(zmq.REQ)
                link.linger = 0
                link.connect(self.address)
            link.rcvtimeo = link.sndtimeo = int(timeout_s * 1000)
            link.send(packed)
            reply = codecs.unpack(link.recv())[0]
        except zmq.ZMQError as error:
            self.close()  # a socket that timed out cannot send again
            cause = "no answer in time" if isinstance(error, zmq.Again) else error
            raise RunError(f"The connection to {self.address} failed: {cause}.") from None
        if isinstance(reply, dict) and "error" in reply:
            raise RunError(f"The server at {self.address} refused: {reply['error']!s:.500}")
        return reply

    def close(self) -> None:
        if self._socket is not None:
            self._socket.close()
        self._socket = None

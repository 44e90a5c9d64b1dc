"""A client's connections to a policy server. Every wait has a timeout."""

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

KEY_VARIABLE = "VLATUNE_API_KEY"  # the environment variable that holds the API key
SECONDS_TO_CONNECT = 10
SECONDS_TO_SEND = 60
MAX_REPLY_BYTES = 256 * 2**20


class Websocket:
    """A blocking connection to an openpi server or a vlatune server.

    Attributes:
        address: The server's address without its secrets, for messages.
        metadata: The message that the server sent when the connection opened.
    """

    def __init__(self, address: str, api_key: str | None = None) -> None:
        from websockets import InvalidURI
        from websockets.uri import parse_uri

        self.address = without_secrets(address)
        self._is_sending = False
        self._exit_stack = contextlib.ExitStack()
        # A connection that the user forgot to close would keep the process from exiting.
        weakref.finalize(self, self._exit_stack.close)
        try:
            parse_uri(address)
        except (InvalidURI, ValueError):  # their messages would show the password
            raise InputError(
                f"{self.address} is not a websocket's address. Write it as ws://HOST:PORT."
            ) from None
        try:
            with self._close_on_failure():
                self._connect(address, api_key or os.environ.get(KEY_VARIABLE))
                self.metadata = self._receive(SECONDS_TO_CONNECT)
        except RunError as error:
            raise InputError(
                f"{error} Check the address, that the server is ready, and ${KEY_VARIABLE}."
            ) from None

    def ask(self, packed: bytes, timeout_s: float) -> dict[Any, Any]:
        """Send a serialized request and return the reply. Any failure raises a RunError."""
        with self._close_on_failure():
            self._is_sending = True
            self._websocket.send(packed)
            self._is_sending = False
            return self._receive(timeout_s)

    def close(self) -> None:
        """Close the connection, even while another thread is blocked in `ask`."""
        if self._is_sending:  # a stalled send holds the lock that the closing handshake needs
            with contextlib.suppress(OSError):
                self._websocket.socket.shutdown(socket.SHUT_RDWR)
        self._exit_stack.close()

    def _connect(self, address: str, api_key: str | None) -> None:
        """Open the websocket, and put a time limit on sending."""
        from websockets.sync.client import connect

        websocket = connect(
            address,
            additional_headers={"Authorization": f"Api-Key {api_key}"} if api_key else None,
            compression=None,
            proxy=None,
            ping_interval=None,
            open_timeout=SECONDS_TO_CONNECT,
            close_timeout=1,
            max_size=MAX_REPLY_BYTES,
        )
        self._websocket = self._exit_stack.enter_context(websocket)
        send_timeout = struct.pack("ll", SECONDS_TO_SEND, 0)  # C's timeval: seconds, microseconds
        self._websocket.socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, send_timeout)

    def _receive(self, timeout_s: float) -> dict[Any, Any]:
        """Return the next message. A text frame is the server's way to report an error."""
        reply = self._websocket.recv(timeout_s)
        if isinstance(reply, str):
            _, _, last_line = reply.strip().rpartition("\n")  # openpi sends a whole traceback
            raise _refusal_error(self.address, last_line)
        message, _ = codecs.unpack(reply)
        return dict(message)

    @contextlib.contextmanager
    def _close_on_failure(self) -> Iterator[None]:
        """Turn any failure into a RunError, and close the connection.

        If it stayed open, a late reply would be taken for the answer to the next request.
        """
        from websockets import WebSocketException

        try:
            yield
        except RunError:
            self.close()
            raise
        except (OSError, TypeError, ValueError, WebSocketException) as error:
            self.close()
            raise _connection_error(self.address, error, isinstance(error, TimeoutError)) from None


class ZeroMq:
    """A blocking connection to a GR00T server. It opens on first use, and again after a failure."""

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
        """Call one of the server's endpoints, such as "get_action", and return its reply."""
        import zmq

        fields = {"endpoint": endpoint, "data": data, "api_token": os.environ.get(KEY_VARIABLE)}
        request = {key: value for key, value in fields.items() if value is not None}
        packed = codecs.pack(request, codec)
        timeout_ms = int(timeout_s * 1000)
        try:
            if self._socket is None:
                self._socket = zmq.Context.instance().socket(zmq.REQ)
                self._socket.linger = 0  # closing must not wait for unsent messages
                self._socket.connect(self.address)
            self._socket.sndtimeo = timeout_ms
            self._socket.rcvtimeo = timeout_ms
            self._socket.send(packed)
            reply, _ = codecs.unpack(self._socket.recv())
        except zmq.ZMQError as error:
            self.close()  # a REQ socket that timed out cannot send again
            raise _connection_error(self.address, error, isinstance(error, zmq.Again)) from None
        if isinstance(reply, dict) and "error" in reply:
            raise _refusal_error(self.address, str(reply["error"]))
        return reply

    def close(self) -> None:
        """Close the socket, if it is open."""
        if self._socket is not None:
            self._socket.close()
        self._socket = None


def _connection_error(address: str, error: Exception, is_timeout: bool) -> RunError:
    cause = "no answer in time" if is_timeout else error
    return RunError(f"The connection to {address} failed: {cause}.")


def _refusal_error(address: str, reason: str) -> RunError:
    return RunError(f"The server at {address} refused: {reason:.500}")

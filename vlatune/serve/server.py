"""Start and stop the network server: bind its ports, warm up the policy, serve, and shut down.

A chunk has H actions, of which a client should execute s. A stock client is one of openpi's or
GR00T's own, as opposed to `vlatune.Client`.
"""

import asyncio
import contextlib
import gc
import logging
import signal
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import uvloop
import zmq
import zmq.asyncio

from vlatune.backends.batching import open_batcher
from vlatune.errors import InputError
from vlatune.serve import zeromq
from vlatune.serve.deployment import Deployment, deploy, warm_up
from vlatune.serve.options import DEFAULT_GROOT_PORT, ServeOptions
from vlatune.serve.recorder import Recorder
from vlatune.serve.service import Service
from vlatune.serve.websocket import WebsocketEndpoint

# At shutdown, requests in flight get this long on top of twice their expected time. There must
# be a limit, because a client may never read its reply.
SHUTDOWN_GRACE_S = 10

# The address of each protocol, "openpi" and "groot", or None if it is not being served.
Addresses = dict[str, str | None]

log = logging.getLogger("vlatune")


def serve(
    options: ServeOptions, ready: Callable[[dict[str, Any]], None], show: Callable[[str], None]
) -> None:
    """Serve until SIGTERM or Ctrl-C, and then finish the requests in flight.

    Args:
        options: What to serve, and where.
        ready: Called once the server is listening, with its addresses, setting and latency.
        show: Called once per second with the status line.

    Raises:
        KeyboardInterrupt: After shutting down, if Ctrl-C was the cause.
    """
    with contextlib.ExitStack() as stack:
        # Bind first, so that a port in use is reported before the slow load. Clients are refused
        # until the socket listens.
        family = socket.AF_INET6 if options.address.version == 6 else socket.AF_INET
        server_socket = stack.enter_context(socket.socket(family))
        server_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _explain_port_errors(options):
            server_socket.bind((str(options.address), options.port))

        deployment = deploy(options)
        recorder = None
        if options.record:
            recorder = Recorder(
                Path(options.record).expanduser(), deployment.policy.spec.history_lags
            )
            stack.callback(recorder.close)
        stack.enter_context(open_batcher(deployment.policy))
        latency_ms = warm_up(deployment)
        service = Service(deployment, options, latency_ms, recorder)
        stack.callback(service.engine.close)
        # Garbage-collecting everything that has been imported would stall a robot for 100 ms.
        gc.freeze()

        def announce(addresses: Addresses) -> None:
            _log_startup(deployment, options, latency_ms, addresses)
            ready({**addresses, "setting": deployment.setting.knobs(), "latency_ms": latency_ms})

        stop_signal = uvloop.run(
            _serve_until_signal(service, options, server_socket, announce, show)
        )
        log.info("Stopped: %s", service.metrics.totals())
    if stop_signal == signal.SIGINT:
        raise KeyboardInterrupt


async def _serve_until_signal(
    service: Service,
    options: ServeOptions,
    server_socket: socket.socket,
    announce: Callable[[Addresses], None],
    show: Callable[[str], None],
) -> int:
    """Listen on both protocols until SIGTERM or SIGINT arrives, and return that signal."""
    loop = asyncio.get_running_loop()
    signals = asyncio.Queue[int]()
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(signal_number, signals.put_nowait, signal_number)
    host = f"[{options.address}]" if options.address.version == 6 else str(options.address)
    port = server_socket.getsockname()[1]
    addresses: Addresses = {"openpi": f"ws://{host}:{port}", "groot": None}

    async with contextlib.AsyncExitStack() as stack:
        context = stack.enter_context(zmq.asyncio.Context())
        router = _bind_groot_port(context, host, options)
        if router is not None:
            stack.enter_context(router)
            addresses["groot"] = router.getsockopt_string(zmq.LAST_ENDPOINT)
            groot_task = asyncio.create_task(zeromq.ZeroMqEndpoint(service, router, port).listen())
            stack.callback(groot_task.cancel)

        # This can fail too: two servers can bind the same port as long as neither listens.
        with _explain_port_errors(options):
            server_socket.listen()
        websocket_endpoint = WebsocketEndpoint(service)
        await stack.enter_async_context(websocket_endpoint.listen(server_socket))
        stack.callback(websocket_endpoint.drop_stalled_clients)
        announce(addresses)

        first_signal = asyncio.create_task(signals.get())
        await asyncio.wait([first_signal], timeout=1)
        while not first_signal.done():
            show(service.metrics.status())
            await asyncio.wait([first_signal], timeout=1)
        await _finish_requests(service, signals)
        return first_signal.result()


async def _finish_requests(service: Service, signals: asyncio.Queue[int]) -> None:
    """Refuse new requests, and wait for those in flight. A second signal ends the wait."""
    service.is_stopping = True
    loop = asyncio.get_running_loop()
    deadline = loop.time() + SHUTDOWN_GRACE_S + 2 * service.in_flight * service.latency_s
    while service.in_flight and signals.empty() and loop.time() < deadline:
        await asyncio.sleep(0.01)


@contextlib.contextmanager
def _explain_port_errors(options: ServeOptions) -> Iterator[None]:
    """Turn a failure to bind or listen into an InputError that names the options to change."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot listen on {options.host}, port {options.port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from None


def _bind_groot_port(
    context: zmq.asyncio.Context, host: str, options: ServeOptions
) -> zmq.asyncio.Socket | None:
    """Return the socket for GR00T's clients, or None with a warning if the default port is taken.

    Failing to bind a port that the user chose is an error.
    """
    port = DEFAULT_GROOT_PORT if options.groot_port is None else options.groot_port
    try:
        return zeromq.bind(context, host, port)
    except zmq.ZMQError as error:
        reason = zmq.strerror(error.errno or 0)
        problem = f"Cannot listen for GR00T's clients on port {port}: {reason}."
        if options.groot_port is not None:
            raise InputError(f"{problem} Choose another --groot-port.") from None
        log.warning("%s They will not reach this server, unless you give --groot-port.", problem)
        return None


def _log_startup(
    deployment: Deployment, options: ServeOptions, latency_ms: float | None, addresses: Addresses
) -> None:
    """Log the setting, the camera mapping, advice for stock clients, and the addresses."""
    latency = f", {latency_ms:.1f} ms per call" if latency_ms else ""
    log.info("Serving %s%s", deployment.describe_setting(), latency)
    for camera, client_name in deployment.cameras.items():
        if client_name != camera:
            log.info("  The policy's camera %s is the client's %s.", camera, client_name)
    _log_stock_client_advice(deployment, options)
    log.info("Ready at %s", " and ".join(address for address in addresses.values() if address))


def _log_stock_client_advice(deployment: Deployment, options: ServeOptions) -> None:
    """Say how to configure openpi's and GR00T's own clients, so that they run the served s."""
    lags = deployment.policy.spec.history_lags
    unsupported = deployment.beyond_stock_clients(sends_history=bool(lags))
    if unsupported:
        log.info("  Use vlatune.Client: stock clients cannot run %s, and are refused.", unsupported)
        return
    s = deployment.setting.s
    H = deployment.policy.spec.horizon
    if options.cuts:
        log.info(
            f"  Stock clients get chunks cut to {s} actions, and must run them all. A client that "
            "expects a longer chunk, as some of openpi's do, needs its replan_steps or "
            f"action_horizon set to {s}. If it asserts the length of the whole chunk, {H}, it also "
            "needs this server started with --no-cut."
        )
    else:
        log.info(
            f"  Stock clients get all {H} actions, and choose their own s: set it to {s} (openpi's "
            "replan_steps or action_horizon, GR00T's n_action_steps). A client that runs all it "
            "gets needs this server started with --cut."
        )
    if lags:
        outcome = "are refused" if deployment.is_pinned else "begin an episode at each request"
        log.info(
            f"  GR00T's clients must send the steps {[-lag for lag in lags]} before the present "
            f"one, as get_modality_config asks. openpi's send no history, and so {outcome}."
        )
    elif deployment.remembers:
        log.info("  They send no history, so the policy treats each request as an episode's first.")

"""`vlatune serve`, from claiming its ports to finishing what is in flight."""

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
from vlatune.serve.options import USUAL_GROOT_PORT, ServeOptions
from vlatune.serve.recorder import Recorder
from vlatune.serve.service import Service
from vlatune.serve.websocket import WebsocketEndpoint

SECONDS_TO_FINISH = 10  # besides twice the queue's own time; a client that never reads is left

log = logging.getLogger("vlatune")


def serve(
    options: ServeOptions, ready: Callable[[dict[str, Any]], None], show: Callable[[str], None]
) -> None:
    """Until SIGTERM, or Ctrl-C, which is raised again. `show` gets the status once a second."""
    with contextlib.ExitStack() as stack:
        family = socket.AF_INET6 if options.address.version == 6 else socket.AF_INET
        bound = stack.enter_context(socket.socket(family))  # clients are refused until it listens
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with _port_must_be_free(options):
            bound.bind((str(options.address), options.port))
        deployment = deploy(options)
        recorder = None
        if options.record:
            recorder = Recorder(Path(options.record).expanduser())
            stack.callback(recorder.close)
        stack.enter_context(open_batcher(deployment.policy))
        latency_ms = warm_up(deployment)
        service = Service(deployment, options, latency_ms, recorder)
        stack.callback(service.engine.close)
        gc.freeze()  # a collection of all that was imported would stall a robot for 100 ms

        def announce(addresses: dict[str, str | None]) -> None:
            _say_what_is_served(deployment, options, latency_ms, addresses)
            ready({**addresses, "setting": deployment.setting.knobs(), "latency_ms": latency_ms})

        stopped_by = uvloop.run(_run(service, options, bound, announce, show))
        log.info("Stopped: %s", service.metrics.status().partition(";")[0])
    if stopped_by == signal.SIGINT:
        raise KeyboardInterrupt


async def _run(
    service: Service,
    options: ServeOptions,
    bound: socket.socket,
    announce: Callable[[dict[str, str | None]], None],
    show: Callable[[str], None],
) -> int:
    loop, signals = asyncio.get_running_loop(), asyncio.Queue[int]()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, signals.put_nowait, number)
    host = f"[{options.address}]" if options.address.version == 6 else str(options.address)
    port = bound.getsockname()[1]
    async with contextlib.AsyncExitStack() as stack:
        context, groot = stack.enter_context(zmq.asyncio.Context()), None
        if router := _claim_for_groot(context, host, options):
            stack.enter_context(router)
            groot = router.getsockopt_string(zmq.LAST_ENDPOINT)
            stack.callback(
                asyncio.create_task(zeromq.ZeroMqEndpoint(service, router, port).listen()).cancel
            )
        with _port_must_be_free(options):  # two servers can both bind, while neither listens
            bound.listen()
        front = WebsocketEndpoint(service)
        await stack.enter_async_context(front.listen(bound))
        stack.callback(front.drop_stalled)
        announce({"openpi": f"ws://{host}:{port}", "groot": groot})
        stop = asyncio.create_task(signals.get())
        while not (await asyncio.wait([stop], timeout=1))[0]:
            show(service.metrics.status())
        service.is_stopping = True
        deadline = loop.time() + SECONDS_TO_FINISH + 2 * service.in_flight * service.latency_s
        while service.in_flight and signals.empty() and loop.time() < deadline:
            await asyncio.sleep(0.01)
        return stop.result()


@contextlib.contextmanager
def _port_must_be_free(options: ServeOptions) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot listen on {options.host}, port {options.port}: {error.strerror}. "
            "Choose another --port or --host."
        ) from None


def _claim_for_groot(
    context: zmq.asyncio.Context, host: str, options: ServeOptions
) -> zmq.asyncio.Socket | None:
    port = USUAL_GROOT_PORT if options.groot_port is None else options.groot_port
    try:
        return zeromq.bind(context, host, port)
    except zmq.ZMQError as error:
        cause = (
            f"Cannot listen for GR00T's clients on port {port}: {zmq.strerror(error.errno or 0)}."
        )
        if options.groot_port is not None:
            raise InputError(f"{cause} Choose another --groot-port.") from None
        log.warning("%s They will not reach this server, unless you give --groot-port.", cause)
        return None


def _say_what_is_served(
    deployment: Deployment,
    options: ServeOptions,
    latency_ms: float | None,
    addresses: dict[str, str | None],
) -> None:
    s = deployment.setting.s
    H = deployment.policy.spec.horizon
    log.info(
        "Serving %s%s", deployment.setting, f", {latency_ms:.1f} ms a call" if latency_ms else ""
    )
    for camera, name in deployment.cameras.items():
        if name != camera:
            log.info("  The policy's camera %s is the client's %s.", camera, name)
    if beyond := deployment.beyond_stock_clients():
        log.info("  Use vlatune.Client: stock clients cannot run %s, and are refused.", beyond)
    elif options.cuts:
        log.info(
            "  Stock clients get chunks cut to %d actions, and must run them all. One that "
            "expects a longer chunk, as some of openpi's do, needs its replan_steps or "
            "action_horizon set to %d. If it asserts the length of the whole chunk, %d, it also "
            "needs this server started with --no-cut.",
            s,
            s,
            H,
        )
    else:
        log.info(
            "  Stock clients get all %d actions, and choose their own s: set it to %d (openpi's "
            "replan_steps or action_horizon, GR00T's n_action_steps). One that runs all it gets "
            "needs this server started with --cut.",
            H,
            s,
        )
    if deployment.remembers and not beyond:
        log.info("  They send no history, so each of their chunks is drawn as an episode's first.")
    log.info("Ready at %s", " and ".join(filter(None, addresses.values())))

"""A worker process: it answers the driver's messages with `Lanes`, and dies with the driver."""

import fcntl
import gc
import os
import pickle
import signal
import socket
import sys
import threading

from vlatune.errors import InputError, describe
from vlatune.sweep.rollout import Lanes
from vlatune.sweep.worker import WorkerLostError


def die_with_driver(lifeline: int) -> None:
    """End this process group when the driver's end of the pipe closes, even by SIGKILL."""
    # Linux ends a process on SIGIO, which reaches a simulator that hangs while it holds the GIL.
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)

    def watch() -> None:  # macOS ignores SIGIO
        os.read(lifeline, 1)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


def serve(channel: socket.socket) -> None:
    with channel.makefile("rb") as inbox:
        try:
            lanes = Lanes(pickle.load(inbox))
            gc.freeze()  # later collections skip everything that was imported
            channel.sendall(pickle.dumps(None))
            while True:
                method, *arguments = pickle.load(inbox)
                channel.sendall(pickle.dumps(getattr(lanes, method)(*arguments)))
        except InputError as error:  # another attempt would not help
            channel.sendall(pickle.dumps(InputError(str(error))))
        except Exception as error:
            channel.sendall(pickle.dumps(WorkerLostError(f"raised {describe(error)}")))


if __name__ == "__main__":
    channel_fd, lifeline_fd = map(int, sys.argv[1:])
    os.set_inheritable(channel_fd, False)  # a simulator's own children must not hold it open
    die_with_driver(lifeline_fd)
    serve(socket.socket(fileno=channel_fd))

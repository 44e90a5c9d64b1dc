"""A worker process. It answers the main process's messages, and dies with that process."""

import contextlib
import fcntl
import gc
import os
import pickle
import signal
import socket
import sys
import threading

from vlatune.errors import InputError, describe_error, print_traceback_if_asked
from vlatune.workers.process import WorkerLostError
from vlatune.workers.rollout import VectorRollout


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
    """Until the driver has no more to say, or something fails. Then the environments close."""
    with channel.makefile("rb") as inbox, contextlib.ExitStack() as stack:
        try:
            lanes = stack.enter_context(contextlib.closing(VectorRollout(pickle.load(inbox))))
            gc.freeze()  # later collections skip everything that was imported
            channel.sendall(pickle.dumps(None))
            while inbox.peek(1):
                method, *arguments = pickle.load(inbox)
                channel.sendall(pickle.dumps(getattr(lanes, method)(*arguments)))
        except Exception as error:
            print_traceback_if_asked(error)
            reply: Exception = WorkerLostError(f"raised {describe_error(error)}")
            if isinstance(error, InputError):  # another attempt would not help
                reply = InputError(str(error))
            channel.sendall(pickle.dumps(reply))


if __name__ == "__main__":
    channel_fd, lifeline_fd = map(int, sys.argv[1:])
    os.set_inheritable(channel_fd, False)  # a simulator's own children must not hold it open
    die_with_driver(lifeline_fd)
    serve(socket.socket(fileno=channel_fd))
    sys.stdout.flush()
    os._exit(0)  # a thread that a simulator left running must not keep the driver waiting

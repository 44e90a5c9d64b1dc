"""Helper processes."""

import os
import subprocess
import sys

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
STDERR = 2


def start_python(module: str, *descriptors: int) -> subprocess.Popen[bytes]:
    """A fresh interpreter, in a process group of its own so that Ctrl-C reaches only the driver.

    multiprocessing would import the caller's main module again, and torch with it.
    """
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        stdout=STDERR,  # a simulator's chatter must stay out of --json
        pass_fds=descriptors,
        start_new_session=True,
        env={**os.environ, **ONE_THREAD, "PYTHONPATH": os.pathsep.join(sys.path)},
    )

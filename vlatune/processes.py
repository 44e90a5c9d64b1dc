"""Start child Python processes, such as simulator workers and the robot's control process."""

import os
import subprocess
import sys

SINGLE_THREAD_ENV = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
STDERR_FD = 2


def start_python(module: str, *descriptors: int) -> subprocess.Popen[bytes]:
    """Run `module` in a new interpreter, which inherits the file `descriptors`.

    The child gets their numbers as its command-line arguments. It has its own process group, so
    that Ctrl-C reaches only the main process. `multiprocessing` is not used because it would
    import the caller's main module again, and torch with it.
    """
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, descriptors)],
        stdin=subprocess.DEVNULL,
        stdout=STDERR_FD,  # whatever a simulator prints must stay out of --json's output
        pass_fds=descriptors,
        start_new_session=True,
        env={**os.environ, **SINGLE_THREAD_ENV, "PYTHONPATH": os.pathsep.join(sys.path)},
    )

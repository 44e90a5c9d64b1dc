"""A stand-in for a worker process, which runs its environments on the calling thread."""

from unittest import mock

from vlatune.workers.rollout import VectorRollout


class InProcessWorker:
    """Runs the real rollouts, with the methods of `Worker` and no process, pipe or timeout."""

    def __init__(self, worker_config, timeout_s=None):
        # An audit hook cannot be removed, so the one that lists an environment's files stays out.
        with mock.patch("sys.addaudithook"):
            self._rollouts = VectorRollout(worker_config)
        self.is_closed = False

    def call(self, method, *arguments):
        return getattr(self._rollouts, method)(*arguments)

    def advance(self, answers, jobs):
        return self._rollouts.advance(answers, jobs)

    def stop(self):
        pass

    def end(self, seconds):
        pass

    def close(self):
        if not self.is_closed:
            self.is_closed = True
            self._rollouts.close()

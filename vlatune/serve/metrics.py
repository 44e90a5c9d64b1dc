"""What the server counts, for Prometheus and for its status line."""

import time
from collections import deque

import numpy as np
import prometheus_client as prometheus

SECONDS = tuple(float(f"{edge:.2g}") for edge in np.geomspace(5e-4, 30, 23))
STATUS_SECONDS = 5


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        ours = {"namespace": "vlatune", "registry": registry}
        labels = ("protocol", "outcome")
        self._requests = prometheus.Counter("requests", "Requests answered", labels, **ours)  # type: ignore[arg-type]
        self._seconds, self._call_seconds, self._batch = (
            prometheus.Histogram(name, meaning, buckets=edges, **ours)  # type: ignore[arg-type]
            for name, meaning, edges in (
                ("request_seconds", "From a request's arrival to its reply", SECONDS),
                ("inference_seconds", "One call of the policy", SECONDS),
                ("batch_size", "Observations in one call", (1, 2, 4, 8, 16, 32, 64)),
            )
        )
        self.queued = prometheus.Gauge("queued", "Requests that wait for the policy", **ours)  # type: ignore[arg-type]
        self.clients = prometheus.Gauge("clients", "Open websockets", **ours)  # type: ignore[arg-type]
        self._recent: deque[tuple[float, float]] = deque(maxlen=50_000)  # when, and how long
        self._served = self._failed = 0

    def note_call(self, observations: int, seconds: float) -> None:
        self._batch.observe(observations)
        self._call_seconds.observe(seconds)

    def note_request(self, protocol: str, outcome: str, seconds: float) -> None:
        self._requests.labels(protocol, outcome).inc()
        if outcome == "ok":
            self._served += 1
            self._seconds.observe(seconds)
            self._recent.append((time.monotonic(), seconds))
        else:
            self._failed += 1

    def exposition(self) -> str:
        return prometheus.generate_latest(self._registry).decode()

    def status(self) -> str:
        while self._recent and self._recent[0][0] < time.monotonic() - STATUS_SECONDS:
            self._recent.popleft()
        line = f"{self._served:,} served, {self._failed:,} refused"
        if not self._recent:
            return f"{line}; idle"
        p50, p99 = np.percentile([seconds * 1000 for _, seconds in self._recent], [50, 99])
        rate = len(self._recent) / STATUS_SECONDS
        return f"{line}; {rate:,.1f} a second, p50 {p50:.1f} ms, p99 {p99:.1f} ms"

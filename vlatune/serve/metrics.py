"""The server's request counts and latencies, for Prometheus and for the terminal's status line."""

import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import prometheus_client as prometheus

# Histogram buckets. Latencies run from 0.5 ms to 30 s on a log scale, rounded to two digits.
LATENCY_BUCKETS_S = tuple(float(f"{edge:.2g}") for edge in np.geomspace(5e-4, 30, 23))
BATCH_SIZE_BUCKETS = (1, 2, 4, 8, 16, 32, 64)

STATUS_WINDOW_S = 5  # the status line's rate and latencies cover this many seconds
MAX_RECENT_REQUESTS = 50_000


class ServedRequest(NamedTuple):
    """When a successful request finished, and how long it took."""

    finished_at: float  # by time.monotonic()
    seconds: float


class Metrics:
    """Collects the metrics of one server.

    Attributes:
        queued: The gauge of requests that wait for the policy. The engine supplies its value.
        clients: The gauge of open websockets. The websocket endpoint supplies its value.
    """

    def __init__(self) -> None:
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        common: dict[str, Any] = {"namespace": "vlatune", "registry": self._registry}
        self._requests = prometheus.Counter(
            "requests", "Requests answered", ("protocol", "outcome"), **common
        )
        self._request_seconds = prometheus.Histogram(
            "request_seconds",
            "Time from a request's arrival to its reply",
            buckets=LATENCY_BUCKETS_S,
            **common,
        )
        self._inference_seconds = prometheus.Histogram(
            "inference_seconds", "Time per call of the policy", buckets=LATENCY_BUCKETS_S, **common
        )
        self._batch_size = prometheus.Histogram(
            "batch_size",
            "Observations per call of the policy",
            buckets=BATCH_SIZE_BUCKETS,
            **common,
        )
        self.queued = prometheus.Gauge("queued", "Requests that wait for the policy", **common)
        self.clients = prometheus.Gauge("clients", "Open websockets", **common)
        self._recent = deque[ServedRequest](maxlen=MAX_RECENT_REQUESTS)
        self._served_count = 0
        self._refused_count = 0

    def record_batch(self, observations: int, seconds: float) -> None:
        """Record the batch size and the duration of one call of the policy."""
        self._batch_size.observe(observations)
        self._inference_seconds.observe(seconds)

    def record_request(self, protocol: str, outcome: str, seconds: float) -> None:
        """Record one request. `outcome` is "ok", "busy", "refused" or "failed"."""
        self._requests.labels(protocol, outcome).inc()
        if outcome == "ok":
            self._served_count += 1
            self._request_seconds.observe(seconds)
            self._recent.append(ServedRequest(time.monotonic(), seconds))
        else:
            self._refused_count += 1

    def prometheus_text(self) -> str:
        """Return the body of the reply to `GET /metrics`."""
        return prometheus.generate_latest(self._registry).decode()

    def totals(self) -> str:
        """Say how many requests have been served and refused since the start."""
        return f"{self._served_count:,} served, {self._refused_count:,} refused"

    def status(self) -> str:
        """Return the status line: the totals, and the recent request rate and latency."""
        window_start = time.monotonic() - STATUS_WINDOW_S
        while self._recent and self._recent[0].finished_at < window_start:
            self._recent.popleft()
        if not self._recent:
            return f"{self.totals()}; idle"
        latencies_ms = [request.seconds * 1000 for request in self._recent]
        p50, p99 = np.percentile(latencies_ms, [50, 99])
        rate = len(self._recent) / STATUS_WINDOW_S
        return f"{self.totals()}; {rate:,.1f} per second, p50 {p50:.1f} ms, p99 {p99:.1f} ms"

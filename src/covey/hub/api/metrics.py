"""This process's Prometheus metrics."""

import functools
import logging
import time

import prometheus_client as prometheus
from starlette.requests import Request
from starlette.responses import Response

from covey.hub.api.errors import Endpoint

log = logging.getLogger("covey.hub.requests")

_LATENCY_BUCKETS_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 5, 60)


class Metrics:
    """Request counts and latencies by route."""

    def __init__(self) -> None:
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        request_counter = prometheus.Counter(
            "covey_requests", "The number of responses sent.", ["route", "status"], registry=self.registry
        )
        latency_histogram = prometheus.Histogram(
            "covey_request_seconds",
            "Time from a request to the start of its response.",
            ["route"],
            buckets=_LATENCY_BUCKETS_SECONDS,
            registry=self.registry,
        )
        self._request_counter, self._latency_histogram = (
            functools.cache(request_counter.labels),
            functools.cache(latency_histogram.labels),
        )

    def instrument_endpoint(self, route: str, endpoint: Endpoint) -> Endpoint:
        """Record metrics for `endpoint`. `route` must be a fixed name, never the path, which may contain a
        claim code.
        """

        async def handle_request(request: Request) -> Response:
            started_at, status = time.perf_counter(), 500
            try:
                response = await endpoint(request)
                status = response.status_code
                return response
            finally:
                self.record_request(route, status, time.perf_counter() - started_at)

        return handle_request

    def record_request(self, route: str, status: int, duration_seconds: float) -> None:
        self._request_counter(route, status).inc()
        self._latency_histogram(route).observe(duration_seconds)
        if log.isEnabledFor(logging.DEBUG):
            fields = {
                "action": "request",
                "route": route,
                "status": status,
                "ms": round(duration_seconds * 1000, 1),
            }
            log.debug("%s responded with %d", route, status, extra=fields)

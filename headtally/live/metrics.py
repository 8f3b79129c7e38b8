"""Prometheus metrics."""

from __future__ import annotations

import math
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from headtally.live.watcher import Watcher


class Metrics:
    def __init__(self, watcher: Watcher | None) -> None:
        self.registry = registry = CollectorRegistry()
        self.requests = Counter(
            "headtally_requests", "Responses to POST /v1/count", ["status"], registry=registry
        )
        self.request_seconds = Histogram(
            "headtally_request_seconds", "Latency of successful count requests", registry=registry
        )
        ProcessCollector(registry=registry)
        if watcher:
            registry.register(_CameraCollector(watcher))


class _CameraCollector(Collector):
    def __init__(self, watcher: Watcher) -> None:
        self._watcher = watcher

    def collect(self) -> Iterator[Metric]:
        up = _create_gauge("camera_up", "1 while the camera is being counted")
        people = _create_gauge("people", "People in the whole frame; NaN when unknown")
        delay = _create_gauge("delay_seconds", "From the last frame's arrival to its row")
        in_zone = _create_gauge("zone_people", "People in a zone; NaN when unknown", "zone")
        density = _create_gauge("zone_people_per_square_metre", "NaN when unknown", "zone")
        firing = _create_gauge("alert_firing", "1 while the alert is firing", "alert")
        rows = _create_counter("rows", "Rows reported", "camera")
        reused = _create_counter("reused", "Rows that reuse the count of an equal frame", "camera")
        missed = _create_counter(
            "missed", "Scheduled counts skipped for lack of a frame or CPU time", "camera"
        )
        connections = _create_counter("connections", "Times that the camera was opened", "camera")
        dropped = _create_counter("dropped", "Messages not delivered to a sink", "sink", "type")
        for state in self._watcher.camera_states:
            name, row = state.camera.name, state.row or {}
            up.add_metric([name], row.get("count") is not None)
            people.add_metric([name], _replace_none_with_nan(row.get("count")))
            delay.add_metric([name], _replace_none_with_nan(row.get("delay")))
            for family, key in ((in_zone, "zones"), (density, "density")):
                for zone, value in row.get(key, {}).items():
                    family.add_metric([name, zone], _replace_none_with_nan(value))
            for alert in self._watcher.dispatcher.list_alerts(name):
                firing.add_metric([name, alert["name"]], alert["firing"])
            reused.add_metric([name], state.reused_count)
            rows.add_metric([name], state.row_count)
            missed.add_metric([name], state.missed_count)
            connections.add_metric([name], self._watcher.get_connection_count(name))
        for sink in self._watcher.dispatcher.list_sinks():
            for message_type, dropped_count in sink["dropped"].items():
                dropped.add_metric([sink["name"], message_type], dropped_count)
        if history := self._watcher.history:
            dropped.add_metric(["history", "count"], history.dropped_count)
        yield from (up, people, delay, in_zone, density, firing)
        yield from (rows, reused, missed, connections, dropped)


def _create_gauge(name: str, description: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"headtally_{name}", description, labels=["camera", *labels])


def _create_counter(name: str, description: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"headtally_{name}", description, labels=labels)


def _replace_none_with_nan(value: float | None) -> float:
    return math.nan if value is None else value

"""An overview in Prometheus's text format. What a broker does not keep is left out."""

from collections.abc import Iterator, Mapping

from prometheus_client import generate_latest
from prometheus_client.core import CollectorRegistry, CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from duto.control.overview import Overview

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_STATES = ("ready", "delayed", "in_flight", "dead")
_TOTALS = {
    "processed": "Messages consumed, dropped ones included.",
    "dropped": "Messages consumed with no output.",
    "failed": "Attempts that failed.",
}
_RECENT = {
    "busy": ("busy_ratio", "The share of its workers' time spent in calls."),
    "median": ("call_median_seconds", "The median length of recent calls."),
    "p95": ("call_p95_seconds", "The 95th percentile of recent calls."),
    "wait": ("wait_seconds", "The mean time from send to claim of recent messages."),
}


def render(overview: Overview) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(overview))
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, overview: Overview) -> None:
        self._overview = overview
        self._status = overview.status

    def collect(self) -> Iterator[Metric]:
        yield from self._pipes()
        paused = {name: entry.paused for name, entry in self._status.filters.items()}
        yield _by_filter("paused", "1 while it is paused.", paused)
        filters = self._status.filters.items()
        held = {name: entry.hold is not None for name, entry in filters}
        yield _by_filter("held", "1 while it holds for an outage or a Pause.", held)
        ticks = {name: f.source.last_tick for name, f in filters if f.source}
        times = {name: tick.timestamp() for name, tick in ticks.items() if tick}
        yield _by_filter("last_tick_timestamp_seconds", "When a source's last tick was due.", times)
        if self._status.runners is not None:
            yield GaugeMetricFamily("duto_runners", "Live runners.", self._status.runners)
            yield from self._filters()
            yield from self._pipelines()

    def _pipelines(self) -> Iterator[Metric]:
        limit = GaugeMetricFamily(
            "duto_pipeline_limit", "1 for what limits a pipeline.", labels=["pipeline", "limit"]
        )
        throughput = GaugeMetricFamily(
            "duto_pipeline_throughput", "Entering messages a second.", labels=["pipeline"]
        )
        for name, pipeline in self._status.pipelines.items():
            limit.add_metric([name, pipeline.limit], 1)
            if pipeline.throughput is not None:
                throughput.add_metric([name], pipeline.throughput)
        yield from (limit, throughput)

    def _pipes(self) -> Iterator[Metric]:
        messages = GaugeMetricFamily(
            "duto_pipe_messages", "Messages in a pipe, by state.", labels=["pipe", "state"]
        )
        capacity = GaugeMetricFamily("duto_pipe_capacity", "A pipe's capacity.", labels=["pipe"])
        for name, pipe in self._status.pipes.items():
            for state in _STATES:
                messages.add_metric([name, state], getattr(pipe, state))
            if pipe.capacity is not None:
                capacity.add_metric([name], pipe.capacity)
        yield from (messages, capacity)

    def _filters(self) -> Iterator[Metric]:
        filters = self._status.filters

        def each(field: str) -> dict[str, float]:
            return {name: getattr(entry, field) for name, entry in filters.items()}

        yield _by_filter("workers", "Workers in all runners.", each("workers"))
        yield _by_filter(
            "desired_workers",
            "Workers that would keep its pace and clear its backlog in a minute.",
            self._overview.desired,
        )
        yield _by_filter("open_groups", "Groups that a join waits for.", each("open_groups"))
        constraints = {pipeline.constraint for pipeline in self._status.pipelines.values()}
        marks = {name: name in constraints for name in filters}
        yield _by_filter("constraint", "1 for the filter that limits its pipeline.", marks)
        for field, help in _TOTALS.items():
            yield _by_filter(field, help, each(field), CounterMetricFamily)
        for field, (metric, help) in _RECENT.items():
            recent = {name: getattr(f.recent, field) for name, f in filters.items() if f.recent}
            yield _by_filter(metric, help, recent)


def _by_filter(
    name: str,
    help: str,
    values: Mapping[str, float | None],
    kind: type[GaugeMetricFamily | CounterMetricFamily] = GaugeMetricFamily,
) -> Metric:
    family = kind(f"duto_filter_{name}", help, labels=["filter"])
    for filter_name, value in values.items():
        if value is not None:
            family.add_metric([filter_name], value)
    return family

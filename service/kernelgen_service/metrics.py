"""Prometheus metrics."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

REQUESTS = Counter("kernelgen_requests", "Answered requests", ["route", "status"], registry=REGISTRY)
LOOKUPS = Counter("kernelgen_lookups", "Kernel requests that were a hit or a miss", ["result"], registry=REGISTRY)
BUILDS = Counter("kernelgen_builds", "Jobs given to workers, by outcome", ["outcome"], registry=REGISTRY)
FAULTS = Counter("kernelgen_store_faults", "Damaged entries and failed operations", ["tier"], registry=REGISTRY)
PENDING = Gauge("kernelgen_builds_pending", "Builds running or waiting", registry=REGISTRY)
CACHE_BYTES = Gauge("kernelgen_cache_bytes", "The size of the disk cache", registry=REGISTRY)
BUILD_SECONDS = Histogram(
    "kernelgen_build_seconds",
    "The time of a job in a worker",
    buckets=(0.025, 0.05, 0.1, 0.2, 0.4, 1, 2, 5, 15, 60),
    registry=REGISTRY,
)

HITS = LOOKUPS.labels("hit")
MISSES = LOOKUPS.labels("miss")


def lookups(result: str) -> int:
    return int(REGISTRY.get_sample_value("kernelgen_lookups_total", {"result": result}) or 0)

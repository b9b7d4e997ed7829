"""The samples that the pool and the vLLM connector export: each name, with its labels."""

from functools import partial
from types import SimpleNamespace

import prometheus_client

from tests.support.dict_tier import DictTier, TieredPool
from vllm_kvplug.daemon.metrics import metrics_of
from vllm_kvplug.shm.stats import Latency


def pool_samples():
    pool = TieredPool(DictTier())
    try:
        stats = pool.stats()
    finally:
        pool.close()
    stats.latencies = {"match": Latency()}
    return _labels_by_name(metrics_of(stats))


def vllm_samples():
    from vllm_kvplug.engines.vllm.metrics import PromMetrics

    registry = prometheus_client.CollectorRegistry()
    kinds = (prometheus_client.Gauge, prometheus_client.Counter, prometheus_client.Histogram)
    made = []

    def make(kind, **options):
        made.append((kind(registry=registry, **options), options["labelnames"]))
        return made[-1][0]

    config = SimpleNamespace(kv_transfer_config=None)
    PromMetrics(config, {kind: partial(make, kind) for kind in kinds}, ["engine"], {0: ["0"]})
    for metric, labels in made:
        metric.labels(*labels)
    return _labels_by_name(registry.collect())


def _labels_by_name(families):
    return {sample.name: set(sample.labels) for family in families for sample in family.samples}

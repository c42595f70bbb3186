"""`cabkgc serve` under load. The clients share the server's cores."""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

import psutil
from accuracy import build_joined_graph, get_model_directory, train_and_evaluate
from harness import CABKGC_COMMAND, format_markdown_table, load_or_compute, resolve_data_source

import cabkgc_hf

DATASET, CLIENT_COUNT = "fb15k-237", 8
Request = tuple[str, str, str | None]  # the method, the path and the body


class BenchmarkServer(NamedTuple):
    """A running `cabkgc serve` process, with its address and bearer token."""

    address: str
    token: str
    process: psutil.Process

    def send_requests(self, requests: list[Request]) -> list[float]:
        """Send `requests` sequentially on one connection, and return each latency in seconds."""
        seconds = []
        with closing(HTTPConnection(self.address)) as connection:
            for request in requests:
                started = time.monotonic()
                connection.request(*request, {"Authorization": f"Bearer {self.token}"})
                response = connection.getresponse()
                body = response.read()
                if response.status != 200:
                    raise SystemExit(f"{request} gave {body!r}")
                seconds.append(time.monotonic() - started)
        return seconds

    def run_load_test(self, requests: list[Request], client_count: int) -> dict[str, float]:
        """Send `requests` from concurrent clients, and return throughput, latency and memory."""
        partitions = [requests[i::client_count] for i in range(client_count)]
        started = time.monotonic()
        with ThreadPoolExecutor(client_count) as pool:
            seconds = [
                latency
                for latencies in pool.map(self.send_requests, partitions)
                for latency in latencies
            ]
        return {
            "rate": len(requests) / (time.monotonic() - started),
            "median": statistics.median(seconds),
            "slow": statistics.quantiles(seconds, n=20)[-1],
            "mebibytes": self.process.memory_info().rss / 2**20,
        }


@contextmanager
def run_server(model: Path) -> Iterator[BenchmarkServer]:
    """Run `cabkgc serve` for `model` on a free port, until the context exits."""
    command = [sys.executable, *CABKGC_COMMAND, "serve", str(model), "--port", "0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            startup_info = json.loads(process.stdout.readline())
            address = urlsplit(startup_info["url"]).netloc
            token = startup_info["token"] or os.environ["CABKGC_TOKEN"]
            yield BenchmarkServer(address, token, psutil.Process(process.pid))
        finally:
            process.terminate()


def build_prediction_requests(
    triples: list[dict[str, str]], count: int, **options: bool
) -> list[Request]:
    """Build `count` single-query requests, of which about half are head queries."""
    rng = random.Random(count)
    queries = (
        triple | {rng.choice(["head", "tail"]): "?"} for triple in rng.choices(triples, k=count)
    )
    return [
        ("POST", "/api/predict", json.dumps({"queries": [query]} | options)) for query in queries
    ]


def build_search_requests(names: list[str], count: int) -> list[Request]:
    """Build `count` search requests, each for a name's prefix with one letter deleted."""
    rng = random.Random(0)
    prefixes = (name[: rng.randint(3, 20)] for name in rng.sample(names, count))
    return [
        ("GET", f"/api/search?{urlencode({'q': prefix[:4] + prefix[5:]})}", None)
        for prefix in prefixes
    ]


def measure_serving(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the prediction and search load tests, and return their statistics."""
    train_and_evaluate(arguments, DATASET)
    triples = cabkgc_hf.load_data(resolve_data_source(arguments, DATASET))["test"].to_pylist()
    runs = {}
    with run_server(get_model_directory(arguments, DATASET)) as server:
        server.send_requests(build_prediction_requests(triples, 20))
        runs["alone"] = server.run_load_test(build_prediction_requests(triples, 500), 1)
        runs["one_end"] = server.run_load_test(
            build_prediction_requests(triples, 5000, one_end=True), CLIENT_COUNT
        )
        runs["together"] = server.run_load_test(
            build_prediction_requests(triples, 5000), CLIENT_COUNT
        )
        runs["long"] = server.run_load_test(
            build_prediction_requests(triples, 45_000), CLIENT_COUNT
        )
    large_model = get_model_directory(arguments, "joined", "untrained")
    cabkgc_hf.train(
        build_joined_graph(arguments)[0], large_model, effort=0, name_encoder=None, overwrite=True
    )
    names = list(cabkgc_hf.load(large_model).graph.entities.names)
    with run_server(large_model) as server:
        server.send_requests(build_search_requests(names, 1))
        runs["search"] = server.run_load_test(build_search_requests(names, 500), 1)
    return runs | {"names": len(names)}


def build_serving_table(arguments: argparse.Namespace) -> str:
    """Tabulate the results of `measure_serving`."""
    runs = load_or_compute(arguments.results, "serving", lambda: measure_serving(arguments))
    labels = {
        "alone": "500 queries, one client",
        "one_end": f"Then 5,000 with `one_end`, {CLIENT_COUNT} clients",
        "together": f"Then 5,000 by default, {CLIENT_COUNT} clients",
        "long": "Then 45,000 more",
        "search": f"500 searches with a typo, among {runs['names']:,} names",
    }
    rows = [
        [
            label,
            f"{runs[name]['rate']:,.0f}",
            *(f"{1000 * runs[name][statistic]:.0f}" for statistic in ("median", "slow")),
            f"{runs[name]['mebibytes']:,.0f}",
        ]
        for name, label in labels.items()
    ]
    columns = ["Requests", "In a second", "Median, ms", "95% within, ms", "Memory after, MiB"]
    return format_markdown_table(columns, rows)

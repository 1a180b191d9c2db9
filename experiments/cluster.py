#!/usr/bin/env python3
"""Measures what docs/cluster.md reports. Each run must account for every message, or it fails.

wire      the bytes that processes send each other
commits   the requests and the time that a commit takes, by number of workers. Its lakes are made under --lakes
"""

import argparse
import os
import random
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TIDEWELL = os.environ.get("TIDEWELL", "tidewell")
MESSAGES, KEYS, FILES = 1_000_000, 250_000, 4
CLUSTER_PORT, METRICS_PORT = 17000, 17100
CONFIG = """
[lake]
path = "{lake}"
commit_every = "{commit_every}"

[sources.shop]
kind = "files"
paths = ["in/*.jsonl"]
format = "debezium"
max_lateness = "{max_lateness}"

[tables.orders]
source = "shop"
key = ["order_id"]
columns = {{ amount = "decimal(12,2)", placed_at = "timestamp(ms)" }}
"""


def message(number: int, key: int, noise: int) -> str:
    """A change as Debezium writes it. One in 16 is a delete."""
    millis, lsn = 1_767_225_600_000 + number // 4, f"00000027:{number:08x}:0001"
    row = (
        f'{{"order_id":{key},"customer_id":{noise % 200_000},"status":"{("new", "paid", "shipped")[noise % 3]}",'
        f'"amount":"{noise % 99_991}.{noise % 89 + 10}","quantity":{noise % 47},"city":"City {noise % 97}",'
        f'"note":null,"placed_at":{millis - noise},"paid":{("true", "false")[noise % 7 > 3]}}}'
    )
    op, before, after = ("d", row, "null") if noise % 16 == 0 else ("u", row, row)
    return (
        f'{{"before":{before},"after":{after},"source":{{"version":"3.2.0.Final","connector":"sqlserver",'
        f'"name":"shop","ts_ms":{millis},"snapshot":"false","db":"Shop","schema":"dbo","table":"Orders",'
        f'"change_lsn":"{lsn}","commit_lsn":"{lsn}","event_serial_no":1}},"op":"{op}","ts_ms":{millis}}}\n'
    )


def append(folder: Path, numbers: range) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rng = random.Random(numbers.start)
    for part in range(FILES):
        with (folder / f"part-{part}.jsonl").open("a") as file:
            for number in numbers[part::FILES]:
                file.write(message(number, rng.randrange(KEYS), rng.getrandbits(30)))


def configured(work: Path, lake: str, commit_every: str, max_lateness: str) -> Path:
    config = work / "pipeline.toml"
    config.write_text(CONFIG.format(lake=lake, commit_every=commit_every, max_lateness=max_lateness))
    return config


@contextmanager
def running(config: Path, processes: int, workers: int) -> Iterator[None]:
    environment = os.environ | {"TIDEWELL_CLUSTER_SECRET": secrets.token_hex(32), "TIDEWELL_LOG": "warn"}
    addresses = ",".join(f"127.0.0.1:{CLUSTER_PORT + process}" for process in range(processes))
    started = []
    for process in range(processes):
        command = [TIDEWELL, "run", str(config), "--workers", str(workers)]
        command += ["--metrics", f"127.0.0.1:{METRICS_PORT + process}"]
        command += ["--cluster", addresses, "--process", str(process)] if processes > 1 else []
        started.append(subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL))
    try:
        yield
    finally:
        for child in started:
            child.send_signal(signal.SIGINT)
        if {child.wait() for child in started} != {0}:
            sys.exit("a run failed")


def metrics(processes: int) -> Counter[str]:
    """Each metric, summed over the processes that answer. Times are in milliseconds."""
    sums: Counter[str] = Counter()
    for process in range(processes):
        try:
            page = urllib.request.urlopen(f"http://127.0.0.1:{METRICS_PORT + process}/metrics").read().decode()
        except OSError:
            continue
        for name, value in (line.split() for line in page.splitlines() if not line.startswith("#")):
            sums[name.removeprefix("tidewell_")] += round(float(value) * (1000 if "seconds" in name else 1))
    return sums


def received(messages: int, processes: int) -> Counter[str]:
    """The metrics, once so many messages are committed."""
    deadline = time.monotonic() + 300
    while (now := metrics(processes))['received_rows_total{table="orders"}'] < messages:
        if time.monotonic() > deadline:
            sys.exit("the input was not committed")
        time.sleep(0.05)
    return now


def wire(work: Path) -> None:
    append(work / "in", range(MESSAGES))
    for processes in [2, 4]:
        with running(configured(work, f"lake-{processes}", "5s", "5s"), processes, 1):
            total = received(MESSAGES, processes)
        sent, read = total["cluster_sent_bytes_total"] / MESSAGES, total["read_bytes_total"] / MESSAGES
        print(f"{processes} processes: {sent:.1f} bytes sent for each message of {read:.0f} bytes")


def commits(work: Path, lakes: str) -> None:
    """Feeds a trickle, so that what is left is the cost of a commit itself."""
    batch, warm_up, measured = 4000, 8, 18
    for processes, workers in [(1, 2), (2, 4)]:
        shutil.rmtree(work / "in", ignore_errors=True)
        config = configured(work, f"{lakes}/{secrets.token_hex(4)}", "1s", "100ms")
        seen = []
        append(work / "in", range(0))
        with running(config, processes, workers):
            for end in range(batch, (warm_up + measured + 1) * batch, batch):
                append(work / "in", range(end - batch, end))
                seen.append(received(end, processes))
        grown = seen[-1] - seen[warm_up - 1]
        names = {kind: f'store_requests_total{{kind="{kind}"}}' for kind in ["put", "get", "list", "delete"]}
        names |= {"ms": "commit_seconds_total", "bytes sent": "cluster_sent_bytes_total"}
        each = ", ".join(f"{grown[name] / grown['commits_total']:.1f} {label}" for label, name in names.items())
        print(f"{processes} x {workers} workers, {grown['commits_total']} commits, each with {each}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("experiment", choices=["wire", "commits"])
    parser.add_argument("--lakes", metavar="URL")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        if arguments.experiment == "wire":
            wire(Path(work))
        else:
            commits(Path(work), arguments.lakes or parser.error("commits needs --lakes"))


if __name__ == "__main__":
    main()

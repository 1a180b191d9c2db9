"""Times the pipeline on Kafka beside a consumer that discards the same messages, and beside the same run from a file.

cargo build --release -p tidewell -p tidewell-sources --bin tidewell --example discard
python testkit/kafka_rate.py target/release BROKERS
"""

import http.server
import io
import json
import random
import resource
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import confluent_kafka
import confluent_kafka.admin
import confluent_kafka.cimpl
import fastavro

MESSAGES = 1_000_000
KEYS = 200_000
PARTITIONS = 8
RUNS = 5

Record = dict[str, Any]


def changes() -> Iterator[tuple[Record, Record]]:
    """Keys and values as Debezium writes them for SQL Server: orders are inserted, and then updated."""
    rng, rows = random.Random(1), dict[int, Record]()
    for number in range(MESSAGES):
        key, millis = rng.randrange(KEYS), 1_767_225_600_000 + number // 4
        before = rows.get(key)
        rows[key] = after = {
            "id": key,
            "customer": key * 7 % 50_000,
            "status": rng.choice(["new", "paid", "packed", "shipped"]),
            "total": rng.randrange(100_000) / 100,
            "email": f"user{key}@example.com",
            "updated": millis,
        }
        source = {"version": "3.6.3.Final", "connector": "sqlserver", "name": "shop", "ts_ms": millis}
        source |= {"snapshot": "false", "db": "Shop", "schema": "dbo", "table": "Orders", "event_serial_no": 1}
        source |= {"change_lsn": f"00000027:{number:08x}:0001", "commit_lsn": f"00000027:{number | 3:08x}:0002"}
        yield {"id": key}, {"before": before, "after": after, "source": source, "op": "u" if before else "c"}


def schema_of(value: Any, name: str) -> Any:
    if not isinstance(value, dict):
        return {int: "long", float: "double", str: "string"}[type(value)]
    fields = [{"name": field, "type": ["null", schema_of(inner, field)]} for field, inner in value.items()]
    return {"type": "record", "name": name, "fields": fields}


KEY, VALUE = next(changes())
SCHEMAS = [schema_of(KEY, "Key"), schema_of({**VALUE, "before": VALUE["after"]}, "Envelope")]


class Registry(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.send_response_only(200)
        self.end_headers()
        self.wfile.write(json.dumps({"schema": json.dumps(SCHEMAS[int(self.path.split("/")[-1])])}).encode())


def fill(brokers: str, file: Path) -> None:
    """Writes the changes to two new topics, `json` and `avro`, and to a file."""
    admin = confluent_kafka.admin.AdminClient({"bootstrap.servers": brokers})
    topics = [confluent_kafka.cimpl.NewTopic(topic, PARTITIONS, 1) for topic in ("json", "avro")]
    for created in admin.create_topics(topics).values():
        created.result()
    producer = confluent_kafka.Producer({"bootstrap.servers": brokers, "compression.type": "lz4", "linger.ms": 1000})
    parsed, encoder = [fastavro.parse_schema(schema) for schema in SCHEMAS], json.JSONEncoder(separators=(",", ":"))

    def framed(schema: int, record: Record) -> bytes:
        encoded = io.BytesIO()
        fastavro.schemaless_writer(encoded, parsed[schema], record)
        return bytes([0, 0, 0, 0, schema]) + encoded.getvalue()

    with file.open("w") as lines:
        for number, (key, value) in enumerate(changes()):
            text, partition = encoder.encode(value), key["id"] % PARTITIONS
            print(text, file=lines)
            producer.produce("json", text, encoder.encode(key), partition)
            producer.produce("avro", framed(1, value), framed(0, key), partition)
            if number % 40_000 == 0:
                producer.flush()
    producer.flush()
    # Some brokers count a partition's end by batches, so each ends with a tombstone in a batch of its own.
    for topic in ("json", "avro"):
        for partition in range(PARTITIONS):
            producer.produce(topic, None, "{}", partition)
    producer.flush()


def timed(*command: str | Path) -> tuple[float, float]:
    """Seconds on the clock, and of CPU."""
    started, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def pipeline(build: Path, folder: Path, source: str) -> tuple[float, float]:
    config = folder / "pipeline.toml"
    table = "[tables.t]\nsource = 's'\nkey = ['id']"
    config.write_text(f"[lake]\npath = 'lake'\n[sources.s]\nformat = 'debezium'\n{source}\n{table}\n")
    shutil.rmtree(folder / "lake", ignore_errors=True)
    seconds = timed(build / "tidewell", "run", config, "--once")
    ledger = json.loads(subprocess.check_output([build / "tidewell", "status", config, "--json"]))["tables"]["t"]
    assert ledger["applied"] == MESSAGES, ledger
    return seconds


def measure(build: Path, brokers: str, folder: Path) -> None:
    registry = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry)
    threading.Thread(target=registry.serve_forever, daemon=True).start()
    kafka = f"kind = 'kafka'\nbrokers = '{brokers}'\nschema_registry = 'http://127.0.0.1:{registry.server_port}'"
    results: dict[str, list[tuple[float, float]]] = {}
    for _ in range(RUNS):
        times = {"file": pipeline(build, folder, "kind = 'files'\npaths = ['changes.jsonl']")}
        for topic in ("json", "avro"):
            times[f"discard {topic}"] = timed(
                build / "examples/discard", brokers, topic, str(PARTITIONS), str(MESSAGES)
            )
            times[topic] = pipeline(build, folder, f"{kafka}\ntopics = ['{topic}']")
        for name, seconds in times.items():
            results.setdefault(name, []).append(seconds)
    for name, runs in results.items():
        clock, cpu = (statistics.median(each) for each in zip(*runs, strict=True))
        print(f"{name:14}{MESSAGES / clock:12,.0f} messages/s {clock:6.2f} s {cpu:6.2f} s of CPU")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        fill(sys.argv[2], Path(scratch, "changes.jsonl"))
        measure(Path(sys.argv[1]), sys.argv[2], Path(scratch))

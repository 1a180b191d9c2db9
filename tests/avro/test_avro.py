"""The same messages in JSON and, encoded by fastavro, in Avro. The broker is librdkafka's mock cluster."""

import base64
import datetime
import decimal
import http.server
import io
import json
import os
import subprocess
import threading
import uuid

import confluent_kafka
import deltalake
import fastavro
import pyarrow
import pytest

CONNECT = "org.apache.kafka.connect.data."
TIME = "io.debezium.time."


def struct(name, /, **fields):
    fields = [{**kind, "field": field} for field, kind in fields.items()]
    return {"type": "struct", "name": name, "fields": fields}


def of(physical, name=None, **parameters):
    return {"type": physical, **({"name": name, "parameters": parameters} if name else {})}


def money(precision, scale):
    return of("bytes", CONNECT + "Decimal", **{"scale": str(scale), "connect.decimal.precision": str(precision)})


def digits(number):
    return number.to_bytes(number.bit_length() // 8 + 1, "big", signed=True)


VARIABLE = struct("io.debezium.data.VariableScaleDecimal", scale=of("int32"), value=of("bytes"))

# Each column's type in Kafka Connect, and its values in three rows.
COLUMNS = {
    "id": (of("int32"), [1, 2, 3]),
    "tiny": (of("int8"), [-128, 127, None]),
    "small": (of("int16"), [-32768, 32767, None]),
    "big": (of("int64"), [-(2**63), 2**63 - 1, None]),
    "single": (of("float"), [1.5, float("inf"), None]),
    "double": (of("double"), [0.1, -1e300, None]),
    "flag": (of("boolean"), [True, False, None]),
    "text": (of("string"), ['Zoë "東京"\n', "", None]),
    "blob": (of("bytes"), [b"\x00\xff", b"", None]),
    "price": (money(12, 4), [digits(-12345), digits(10**12 - 1), None]),
    "huge": (money(50, 2), [digits(10**45), digits(-1), None]),
    "free": (VARIABLE, [{"scale": 5, "value": digits(314159)}, {"scale": 0, "value": digits(-7)}, None]),
    "day": (of("int32", TIME + "Date"), [19782, -1, None]),
    "clock": (of("int64", TIME + "MicroTime"), [45296789012, 0, None]),
    "millis": (of("int64", TIME + "Timestamp"), [1709210096789, -1, None]),
    "micros": (of("int64", TIME + "MicroTimestamp"), [1709210096789012, 9223372036825200000, None]),
    "nanos": (of("int64", TIME + "NanoTimestamp"), [1709210096789012345, 0, None]),
    "zoned": (of("string", TIME + "ZonedTimestamp"), ["2024-02-29T07:04:56.789012Z", "1969-12-31T23:59:59Z", None]),
    "uid": (of("string", "io.debezium.data.Uuid"), [str(uuid.UUID(int=7)), None, None]),
    "doc": (of("string", "io.debezium.data.Json"), ['{"a": [1, null]}', "7", None]),
    "prices": ({"type": "array", "items": money(6, 2)}, [[digits(125), None], [], None]),
    "point": (struct("Point", x=of("double"), tag=of("bytes")), [{"x": 2.5, "tag": b"t"}, None, None]),
    "labels": ({"type": "map", "keys": of("string"), "values": of("string")}, [{"a": "b"}, {}, None]),
}


def envelope_schema(columns):
    row = struct("shop.Value", **columns)
    texts = {name: of("string") for name in ["connector", "db", "schema", "table", "sequence"]}
    source = struct("shop.Source", **texts, ts_ms=of("int64"), lsn=of("int64"))
    return struct("shop.Envelope", before=row, after=row, source=source, op=of("string"))


def changes():
    """Keys and values with their schemas: inserts, a schema change, values left out, a delete and a heartbeat."""
    old = {name: kind for name, (kind, _) in COLUMNS.items()}
    new = {**old, "small": of("int32"), "added": of("string")}
    rows = [{name: values[row] for name, (_, values) in COLUMNS.items()} for row in range(3)]
    omitted = "__debezium_unavailable_value"
    update = {**rows[0], "small": 70000, "added": "x", "text": omitted, "blob": omitted.encode()}
    steps = [("c", old, row) for row in rows] + [("u", new, update), ("d", new, {"id": 3})]
    for lsn, (op, columns, row) in enumerate(steps, 100):
        source = {"connector": "postgresql", "db": "shop", "schema": "public", "table": "t", "ts_ms": lsn, "lsn": lsn}
        source["sequence"] = json.dumps([str(lsn - 1), str(lsn)])
        value = {"before": None, "after": None if op == "d" else row, "source": source, "op": op}
        yield (struct("shop.Key", id=of("int32")), {"id": row["id"]}), (envelope_schema(columns), value)
    yield (struct("Server", name=of("string")), {"name": "shop"}), (struct("Beat", ts_ms=of("int64")), {"ts_ms": 1})


def avro_schema(connect, defined):
    """What Confluent's converter makes of a Connect schema."""
    kind, name = connect["type"], connect.get("name")
    plain = {"int8": "int", "int16": "int", "int32": "int", "int64": "long", "struct": "record"}
    schema = {"type": plain.get(kind, kind)}
    if kind in ("int8", "int16"):
        schema["connect.type"] = kind
    if name:
        schema |= {"connect.name": name, "connect.parameters": connect.get("parameters", {})}
    if kind == "struct":
        if name in defined:
            return name
        defined.add(name)
        fields = [(field["field"], ["null", avro_schema(field, defined)]) for field in connect["fields"]]
        schema |= {"name": name, "fields": [{"name": name, "type": kind, "default": None} for name, kind in fields]}
    for inner in ("items", "values"):
        if inner in connect:
            schema[inner] = ["null", avro_schema(connect[inner], defined)]
    return schema


def as_json(connect, value):
    encoder = json.JSONEncoder(separators=(",", ":"), default=lambda data: base64.b64encode(data).decode())
    text = encoder.encode({"schema": connect, "payload": value})
    return text.replace("Infinity", '"Infinity"').encode()


class Pipeline:
    def __init__(self, folder, producer, schemas, registry):
        self.folder, self.producer, self.schemas, self.registry = folder, producer, schemas, registry

    def framed(self, schema, value):
        if schema not in self.schemas:
            self.schemas.append(schema)
        encoded = io.BytesIO()
        fastavro.schemaless_writer(encoded, schema, value)
        return b"\0" + self.schemas.index(schema).to_bytes(4, "big") + encoded.getvalue()

    def tidewell(self, *arguments):
        command = [os.environ["TIDEWELL"], *arguments]
        return subprocess.run(command, cwd=self.folder, check=True, stdout=subprocess.PIPE, text=True).stdout

    def load(self, topic, messages):
        """Sends the messages, and runs the config that `init` writes for them. Returns history and current state."""
        for key, value in messages:
            self.producer.produce(topic, key=key, value=value, partition=0)
        self.producer.flush()
        (broker,) = self.producer.list_topics().brokers.values()
        config = self.tidewell("init", f"kafka://{broker.host}:{broker.port}/{topic}?schema_registry={self.registry}")
        (self.folder / "pipeline.toml").write_text(config.replace('path = "lake"', f'path = "{topic}"'))
        self.tidewell("run", "pipeline.toml", "--once")
        (table,) = (self.folder / topic).glob("[a-z]*")
        return read(table / "history"), read(table / "current")


def read(folder):
    query = deltalake.QueryBuilder().register("t", deltalake.DeltaTable(folder))
    return pyarrow.table(query.execute("SELECT * FROM t ORDER BY _time").read_all())


@pytest.fixture
def pipeline(tmp_path):
    schemas = [None]

    class Registry(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"schema": json.dumps(schemas[int(self.path.split("/")[-1])])}).encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Registry) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        producer = confluent_kafka.Producer({"test.mock.num.brokers": 1})
        yield Pipeline(tmp_path, producer, schemas, f"http://127.0.0.1:{server.server_port}")
        server.shutdown()


def test_debezium_in_avro_gives_the_same_tables_as_in_json(pipeline):
    def as_avro(connect, value):
        return pipeline.framed(avro_schema(connect, set()), value)

    tables = [
        pipeline.load(encode.__name__, [(encode(*key), encode(*value)) for key, value in changes()])
        for encode in (as_json, as_avro)
    ]
    for from_json, from_avro in zip(*tables, strict=True):
        assert from_json.schema == from_avro.schema
        assert [name for name in from_json.schema.names if from_json[name] != from_avro[name]] == []
    history, current = tables[1]
    assert history["_op"].to_pylist() == ["insert", "insert", "insert", "update", "delete"]
    wanted = {"id": 1, "small": 70000, "price": decimal.Decimal("-1.2345"), "blob": b"\x00\xff", "free": "3.14159"}
    assert current.select(list(wanted)).to_pylist()[1] == wanted


def test_avros_own_logical_types(pipeline):
    moment = datetime.datetime(2026, 1, 2, 3, 4, 5, 678000, datetime.UTC)
    fixed = {"type": "fixed", "name": "Amount", "size": 4, "logicalType": "decimal", "precision": 8, "scale": 2}
    columns = {
        "time": ({"type": "long", "logicalType": "timestamp-millis"}, moment),
        "exact": ({"type": "long", "logicalType": "timestamp-micros"}, moment),
        "local": ({"type": "long", "logicalType": "local-timestamp-micros"}, moment.replace(tzinfo=None)),
        "day": ({"type": "int", "logicalType": "date"}, moment.date()),
        "amount": (fixed, decimal.Decimal("-12.50")),
        "uid": ({"type": "string", "logicalType": "uuid"}, str(uuid.UUID(int=7))),
        "colour": ({"type": "enum", "name": "Colour", "symbols": ["red", "blue"]}, "blue"),
        "either": (["null", "long", "string"], "text"),
    }
    fields = [{"name": name, "type": kind} for name, (kind, _) in columns.items()]
    row = {name: value for name, (_, value) in columns.items()}
    message = pipeline.framed("string", "ann"), pipeline.framed({"type": "record", "name": "E", "fields": fields}, row)
    _, current = pipeline.load("events", [message])
    assert current.select([*row, "message_key"]).to_pylist() == [{**row, "message_key": "ann"}]

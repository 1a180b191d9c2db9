"""Other Delta readers must agree with each other, and with `tidewell snapshot`, on what a lake holds."""

import json
import os
import re
import runpy
import subprocess
from datetime import datetime
from pathlib import Path

import chdb
import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable, QueryBuilder

CONFIG = """
[lake]
path = "lake"
retention = "0s"
[sources.s]
kind = "files"
paths = ["in/*"]
format = "debezium"
[tables.t]
source = "s"
key = ["id"]
keep_before = true
columns = { price = "decimal(9,2)", at = "timestamp(us)" }
"""
RUNS, KEYS = 25, 40


def tidewell(folder, *arguments):
    subprocess.run([os.environ["TIDEWELL"], *arguments], cwd=folder, check=True, capture_output=True)


def delta_rs(path, where="true"):
    query = QueryBuilder().register("t", DeltaTable(path))
    return pl.from_arrow(pa.table(query.execute(f"SELECT * FROM t WHERE {where}").read_all()))


def polars(path):
    return pl.scan_delta(str(path)).collect()


def clickhouse(path):
    return pl.from_arrow(chdb.query(f"SELECT * FROM deltaLakeLocal('{path}')", "ArrowTable"))


@pytest.fixture(scope="module", params=["note", "a note"])
def lake(request, tmp_path_factory):
    """It has deletion vectors, a widened type, a late column, compacted files and a log that starts at a checkpoint."""
    folder, note = tmp_path_factory.mktemp("lake"), request.param
    (folder / "in").mkdir()
    (folder / "p.toml").write_text(CONFIG)
    for run in range(RUNS):
        lines = []
        for step in range(KEYS if run == 0 else 7):
            n = run * KEYS + step
            row = {"id": n * 7 % KEYS, "n": n if run < 5 else n + 0.5, "price": f"{n}.25", "at": n * 1000 + 999}
            row |= {note: f"é{n}" if run > 8 else None}
            op = "d" if n % 11 == 0 else "u"
            source = {"connector": "postgresql", "lsn": n, "ts_ms": n}
            lines.append(json.dumps({"op": op, "before": row, "after": None if op == "d" else row, "source": source}))
        (folder / "in" / str(run)).write_text("\n".join(lines) + "\n")
        tidewell(folder, "run", "p.toml", "--once")
    tidewell(folder, "snapshot", "p.toml", "--out", ".")
    tidewell(folder, "changes", "p.toml", "t", "--out", "history.parquet")
    assert not (folder / "lake/t/current/_delta_log" / f"{0:020}.json").exists()
    return folder, note


@pytest.mark.parametrize("read", [delta_rs, polars, clickhouse])
@pytest.mark.parametrize(("part", "truth"), [("current", "t.parquet"), ("history", "history.parquet")])
def test_readers_agree(lake, read, part, truth):
    folder, note = lake

    def comparable(rows):
        return rows.select("id", "n", "price", pl.col("at").dt.epoch("us"), note).sort("n").rows()

    wanted = comparable(pl.read_parquet(folder / truth))
    assert len(wanted) > KEYS / 2
    assert comparable(read(folder / "lake/t" / part)) == wanted


def test_statistics_skip_no_row(lake):
    history = lake[0] / "lake/t/history"
    newest: datetime = delta_rs(history)["at"].max()
    assert newest.microsecond % 1000 == 999
    assert len(delta_rs(history, f"\"at\" >= '{newest}'")) == 1


def test_the_manuals_examples_run(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/reading.md").read_text()
    tidewell(tmp_path, "demo", ".")
    monkeypatch.chdir(tmp_path)
    for example in re.findall(r"```python\n(.*?)```", manual, re.DOTALL):
        (tmp_path / "example.py").write_text(example)
        names = runpy.run_path("example.py")
        assert len(names["orders"]) in (600, 1800)

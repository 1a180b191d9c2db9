"""The other engines' side of the experiments.

Each task prints a line of JSON: the seconds that it took, imports aside, its peak memory, and a count to check it by.
"""

import json
import resource
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

Work = Callable[[], int]


def duckdb_sql(*statements: str) -> Work:
    """Runs the statements. The last gives the count."""
    import duckdb

    def work() -> int:
        db = duckdb.connect()
        return int([db.execute(statement).fetchall() for statement in statements][-1][0][0])

    return work


def clickhouse_job(files: str, out: str) -> Work:
    from chdb import session

    connect: Any = session.Session
    row = "Tuple(id Int64, n Int64, status String, amount Decimal(12, 2), city String, note Nullable(String))"
    layout = f"before {row}, after {row}, source Tuple(commit_lsn String, change_lsn String, ts_ms Int64), op String"
    values = ", ".join(
        f"if(op = 'd', before.{c}, after.{c}) AS {c}" for c in ["id", "n", "status", "amount", "city", "note"]
    )

    def work() -> int:
        db = connect()
        db.query(
            f"""CREATE TABLE history ENGINE = Memory AS
            SELECT {values}, op, source.ts_ms AS time, concat(source.commit_lsn, source.change_lsn) AS position
            FROM file('{files}', JSONEachRow, '{layout}') ORDER BY position LIMIT 1 BY position"""
        )
        db.query(f"INSERT INTO FUNCTION file('{out}/history.parquet') SELECT * FROM history")
        db.query(
            f"""INSERT INTO FUNCTION file('{out}/current.parquet') SELECT * FROM history
            WHERE op != 'd' AND position IN (SELECT max(position) FROM history GROUP BY id)"""
        )
        return int(str(db.query(f"SELECT count() FROM file('{out}/current.parquet')")))

    return work


def polars_history(files: str | Path) -> Any:
    import polars as pl

    row = pl.Struct({"id": pl.Int64, "n": pl.Int64} | dict.fromkeys(["status", "amount", "city", "note"], pl.String))
    source = pl.Struct({"commit_lsn": pl.String, "change_lsn": pl.String, "ts_ms": pl.Int64})
    part = pl.col("source").struct.field
    messages = pl.scan_ndjson(files, schema={"before": row, "after": row, "source": source, "op": pl.String})
    changes = messages.select(
        pl.coalesce("after", "before").struct.unnest(),
        "op",
        time=part("ts_ms"),
        position=part("commit_lsn") + part("change_lsn"),
    )
    typed = changes.with_columns(pl.col("amount").cast(pl.Decimal(12, 2)))
    return typed.unique("position").sort("position").collect(engine="streaming")


def polars_job(files: str, out: str) -> Work:
    import polars as pl

    def work() -> int:
        history = polars_history(files)
        history.write_parquet(f"{out}/history.parquet", compression="snappy")
        current = history.unique("id", keep="last").filter(pl.col("op") != "d")
        current.write_parquet(f"{out}/current.parquet", compression="snappy")
        return len(current)

    return work


def merge(table: str, changes: Any) -> None:
    """Applies each key's newest change, unless the table has a newer one."""
    from deltalake import DeltaTable

    newest = changes.unique("id", keep="last").to_arrow()
    merger = DeltaTable(table).merge(newest, "t.id = s.id", source_alias="s", target_alias="t")
    merger = merger.when_matched_delete("s.op = 'd' AND s.position > t.position")
    merger.when_matched_update_all("s.position > t.position").when_not_matched_insert_all("s.op != 'd'").execute()


def delta_job(files: str, out: str) -> Work:
    from deltalake import DeltaTable

    def work() -> int:
        history = polars_history(files)
        history.write_delta(f"{out}/history")
        history.clear().write_delta(f"{out}/current")
        merge(f"{out}/current", history)
        return int(DeltaTable(f"{out}/current").to_pyarrow_dataset().count_rows())

    return work


def delta_merges(load: str, updates: str, out: str) -> Work:
    """Loads a table, and then merges the next file of updates into it each time that the work is called."""
    polars_history(load).write_delta(out)
    batches = [polars_history(file) for file in sorted(Path(updates).iterdir())]

    def work() -> int:
        before = sum(file.stat().st_size for file in Path(out).rglob("*"))
        merge(out, batches.pop(0))
        return sum(file.stat().st_size for file in Path(out).rglob("*")) - before

    return work


def polars_scan(path: str) -> Work:
    """Reads all of a Delta table or a Parquet file."""
    import polars as pl

    scan: Any = pl.scan_parquet if path.endswith(".parquet") else pl.scan_delta
    return lambda: len(scan(path).select("id", "n", "status", "amount", "city", "note").collect())


def delta_scan(path: str) -> Work:
    """Reads all of a Delta table with delta-rs."""
    from deltalake import DeltaTable, QueryBuilder

    query = "SELECT id, n, status, amount, city, note FROM t"
    return lambda: int(QueryBuilder().register("t", DeltaTable(path)).execute(query).read_all().num_rows)


def add_delta_log(folder: str) -> Work:
    """Makes a Delta table of the Parquet file in a folder, which stays as it is."""
    from deltalake import convert_to_deltalake

    def work() -> int:
        convert_to_deltalake(folder)
        return 0

    return work


ALL: list[Callable[..., Work]] = [
    duckdb_sql,
    clickhouse_job,
    polars_job,
    delta_job,
    delta_merges,
    polars_scan,
    delta_scan,
    add_delta_log,
]
TASKS = {task.__name__: task for task in ALL}


def main(task: str, rounds: str, *arguments: str) -> None:
    work, times, count = TASKS[task](*arguments), [], 0
    for _ in range(int(rounds)):
        started = time.perf_counter()
        count = work()
        times.append(time.perf_counter() - started)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"seconds": statistics.median(times), "megabytes": megabytes, "count": count}))


if __name__ == "__main__":
    main(*sys.argv[1:])

# mypy: disable-error-code="import-untyped, no-untyped-call"
"""Writes typed tables with the real libraries, for `diff` to compare.

Of each format, `a` and `same` have the same content, and `b` has one float moved by one step.
"""

import datetime
import decimal
import sqlite3
from typing import Any

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

ROWS = 300
CHANGED_ROW = 217
START = datetime.datetime(2024, 5, 1, 12, 0, 0)


def frame(is_changed: bool = False, loaded: datetime.datetime = START) -> Any:
    score = np.arange(ROWS) / 8 + 0.0625
    if is_changed:
        score[CHANGED_ROW] = np.nextafter(score[CHANGED_ROW], 99)
    names = [f"a rather long name {row % 7}" for row in range(ROWS)]
    return pd.DataFrame({"id": np.arange(ROWS), "name": names, "score": score, "loaded": loaded})


def write_arrow(table: Any, name: str, rows: int, compression: str | None = None) -> None:
    make = pa.ipc.new_stream if name.endswith("s") else pa.ipc.new_file
    with make(name, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, max_chunksize=rows)


def write_sqlite(table: Any, name: str, page_bytes: int = 4096) -> None:
    database = sqlite3.connect(name)
    database.execute(f"pragma page_size = {page_bytes}")
    if page_bytes != 4096:
        database.executescript("pragma journal_mode = wal; create table gone as select zeroblob(9000)")
    table.to_sql("results", database, index=False)
    database.executescript("""
        create index by_score on results (score desc, id, name, loaded);
        create view endless as with recursive n(i) as (select 1 union all select i from n) select * from n;
        create table "odd "" name" (key primary key, twice as (key * 2)) without rowid;
        insert into "odd "" name" values (2), ('x'), (x'ff');
        create virtual table words using fts5(text);
        insert into words values ('hello');
        drop table if exists gone;
    """)
    if page_bytes != 4096:
        database.execute("analyze")
    database.close()


VARIANTS = {
    "a": frame(),
    "b": frame(is_changed=True),
    "later": frame(loaded=START + datetime.timedelta(seconds=5)),
    "turned": frame()[::-1].reset_index(drop=True),
    "short": frame()[:-2],
}
for stem, table in VARIANTS.items():
    table.to_parquet(f"{stem}.parquet")
    write_arrow(pa.table(table), f"{stem}.arrow", ROWS)
    write_arrow(pa.table(table), f"{stem}.arrows", ROWS)
    write_sqlite(table, f"{stem}.sqlite")
    # A workbook keeps sixteen digits, which are too few for one step.
    if stem == "b":
        table.loc[CHANGED_ROW, "score"] += 1e-13
    table.to_excel(f"{stem}.xlsx", sheet_name="results", index=False, engine="openpyxl")

plain = pa.table(frame()).replace_schema_metadata()
relaid = plain.set_column(1, "name", plain["name"].cast(pa.string()).dictionary_encode())
relaid = relaid.set_column(3, "loaded", plain["loaded"].cast(pa.timestamp("ms")))
pq.write_table(relaid, "same.parquet", row_group_size=64, compression="zstd", data_page_version="2.0")
for codec in ["none", "gzip", "brotli", "lz4"]:
    pq.write_table(plain, f"{codec}.parquet", row_group_size=101, compression=codec, use_dictionary=False)
write_arrow(relaid, "same.arrow", 77, "lz4")
write_arrow(relaid, "same.arrows", 50, "zstd")
write_sqlite(frame(), "same.sqlite", page_bytes=1024)
frame().to_excel("same.xlsx", sheet_name="results", index=False, engine="xlsxwriter")

frame().set_axis(pd.RangeIndex(1, ROWS + 1)).to_parquet("index.parquet")
frame().astype({"id": "int32"}).to_parquet("narrow.parquet")
frame()[["name", "id", "score", "loaded"]].to_parquet("moved.parquet")
for stem, made, accuracy in [("a", "12:00:00", "0.9"), ("same", "12:00:05", "0.9"), ("b", "12:00:00", "0.8")]:
    noted = plain.replace_schema_metadata({"created": f"2024-05-01T{made}", "accuracy": accuracy})
    pq.write_table(noted, f"noted-{stem}.parquet")

# Each column has two rows here. The third value takes the place of the second in the other file.
SORTS: dict[str, tuple[Any, list[Any]]] = {
    "bool": (pa.bool_(), [None, True, False]),
    "u64": (pa.uint64(), [0, 2**64 - 1, 2**64 - 2]),
    "f16": (pa.float16(), [np.float16("nan"), np.float16(0.0), np.float16(-0.0)]),
    "null": (pa.float64(), [1.0, None, float("nan")]),
    "text": (pa.string(), ["é", "", None]),
    "bytes": (pa.binary(), [b"", b"\xff", b"\xfe"]),
    "decimal": (pa.decimal128(30, 2), [None, decimal.Decimal("1.25"), decimal.Decimal("1.26")]),
    "date": (pa.date32(), [-5, 7, 8]),
    "instant": (pa.timestamp("ns", "UTC"), [-1, 1, 2]),
    "clock": (pa.time64("us"), [0, 1, 2]),
    "duration": (pa.duration("ms"), [0, 1, 2]),
    "vector": (pa.list_(pa.float32()), [[], [1.0, 2.0], [1.0, 2.0000002]]),
    "lists": (pa.list_(pa.list_(pa.string())), [None, [["a"], ["b"]], [["a", "b"], []]]),
    "record": (pa.struct({"x": pa.int8()}), [{"x": 1}, {"x": None}, None]),
    "map": (pa.map_(pa.string(), pa.int8()), [[], [("k", 1)], [("l", 1)]]),
    "category": (pa.dictionary(pa.int8(), pa.string()), ["x", "y", "z"]),
}
for stem, second in [("a", 1), ("b", 2)]:
    sorts = pa.table(
        {name: pa.array([cells[0], cells[second]], sort) for name, (sort, cells) in SORTS.items()}
    )
    pq.write_table(sorts, f"sorts-{stem}.parquet")
    write_arrow(sorts, f"sorts-{stem}.arrow", 1)

for stem, cell, value in [("a", "B2", "=A2*2"), ("formula", "B2", "=A2*3"), ("moved", "B3", "=A2*2")]:
    book = openpyxl.Workbook()
    book.worksheets[0]["A2"] = 1
    book.worksheets[0][cell] = value
    book.save(f"sum-{stem}.xlsx")

# Each of these pairs differs in one thing that is easy to lose on the way from the file to its cells.
for number, order, zone in [(1, ["low", "high"], "UTC"), (2, ["high", "low"], "Asia/Tokyo")]:
    ranked = pd.DataFrame({"x": pd.Categorical(["low", "high"], order, ordered=True)})
    ranked.to_parquet(f"subtle-rank-{number}")
    ranked.to_feather(f"subtle-arrow-rank-{number}")
    pq.write_table(pa.table({"x": pa.array([0], pa.timestamp("s", zone))}), f"subtle-zone-{number}")
    pd.DataFrame({"x": [1]}).rename_axis(columns=zone).to_parquet(f"subtle-name-{number}")
    noted = pd.DataFrame({"x": [1]})
    noted.attrs["count"] = 2**70 + number
    noted.to_feather(f"subtle-attrs-{number}")
    cutoff = {"cutoff": f"202{number}-01-01 00:00:00"}
    pq.write_table(plain.replace_schema_metadata(cutoff), f"subtle-cutoff-{number}")
    inner = pa.struct([pa.field("length", pa.int8(), metadata={"unit": zone})])
    pq.write_table(pa.table({"x": pa.array([{"length": 1}], inner)}), f"subtle-unit-{number}")
    book = openpyxl.Workbook()
    book.worksheets[0].append(["x", "x"])
    book.worksheets[0].cell(1, number).hyperlink = "file:///report"
    book.save(f"subtle-link-{number}")

deep = pa.array([1])
for _ in range(1000):
    deep = pa.StructArray.from_arrays([deep], ["x"])
pq.write_table(pa.table({"x": deep}), "deep.parquet", store_schema=False)
book = openpyxl.Workbook()
book.worksheets[0]["XFD1048576"] = 1
book.save("corner.xlsx")
for stem in ["parts", "parts-again"]:
    frame().to_parquet(stem, partition_cols=["name"])

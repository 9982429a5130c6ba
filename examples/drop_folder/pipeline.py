"""CSV files that are dropped in a folder become Parquet files. Bad rows become dead letters."""

from dataclasses import asdict, dataclass
from datetime import date
from decimal import Decimal
from pathlib import Path

import pyarrow
import pyarrow.parquet

import duto

EUROS_FOR_ONE = {"EUR": Decimal(1), "GBP": Decimal("1.15"), "BRL": Decimal("0.16")}
SCHEMA = pyarrow.schema(
    {
        "order": pyarrow.int64(),
        "day": pyarrow.date32(),
        "currency": pyarrow.string(),
        "euros": pyarrow.decimal128(12, 2),
    }
)

app = duto.Pipeline()
app.pipe("rows", capacity=10_000)  # A huge file is read no faster than its rows are used.
app.watch("drop/*.csv", to="rows", rows=True)


@dataclass
class Row:
    order: int
    day: date
    amount: Decimal
    currency: str


@dataclass
class Sale:
    order: int
    day: date
    currency: str
    euros: Decimal


@app.filter("rows", to="valid")
def validate(row: Row) -> Row:
    if row.amount <= 0:
        raise duto.Reject(f"The amount is {row.amount}")
    if row.currency not in EUROS_FOR_ONE:
        raise duto.Reject(f"There is no rate for {row.currency}")
    return row


@app.filter("valid", to="sales")
def enrich(row: Row) -> Sale:
    euros = round(row.amount * EUROS_FOR_ONE[row.currency], 2)
    return Sale(row.order, row.day, row.currency, euros)


@app.collect("sales", to="files", size=50_000, wait=10)
def write(batch: duto.Batch[Sale]) -> Path:
    """A retry has the same id and the same rows, so it replaces its own file."""
    path = Path("parquet", f"part-{batch.id}.parquet")
    path.parent.mkdir(exist_ok=True)
    unfinished = path.with_name(f".{path.name}")
    table = pyarrow.Table.from_pylist([asdict(sale) for sale in batch], SCHEMA)
    pyarrow.parquet.write_table(table, unfinished)
    return unfinished.replace(path)

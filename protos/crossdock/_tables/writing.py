"""Writes a table as CSV or Parquet, a batch at a time."""

import csv
import io
from typing import IO

import pyarrow as pa
import pyarrow.parquet as pq

from crossdock._tables.answers import as_text
from crossdock._tables.columns import plain_values
from crossdock._tables.frames import UNNAMED_INDEX
from crossdock._tables.names import inert

_GROUP_BYTES = 8 << 20


def write_csv(reader: pa.RecordBatchReader, file: IO[bytes]) -> None:
    text = io.TextIOWrapper(file, "utf-8", newline="")
    writer = csv.writer(text)
    names = [name for name in reader.schema.names if not name.startswith(UNNAMED_INDEX)]
    writer.writerow(map(inert, names))
    for batch in reader:
        columns = (
            [inert(as_text(value) or "") for value in plain_values(c)]
            for c in batch.select(names).columns
        )
        writer.writerows(zip(*columns, strict=True))
    text.detach()


def write_parquet(reader: pa.RecordBatchReader, file: IO[bytes]) -> None:
    with pq.ParquetWriter(file, reader.schema) as writer:
        group: list[pa.RecordBatch] = []
        for batch in reader:
            group.append(batch)
            if sum(each.nbytes for each in group) >= _GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group = []
        if group:
            writer.write_table(pa.Table.from_batches(group))

"""Each cell of a workbook is read by its own type and number format, in every kind of file."""

import io
import json
import zipfile
from datetime import date, datetime, time

import odfdo
import openpyxl
import pyarrow.parquet as pq
import pytest
import xlwt

from crossdock._tables.cells import value_of
from crossdock._tables.sources import open_source
from crossdock._tables.writing import write_csv

ERROR = "#DIV/0!"
# For each column: its cells as (value, number format, text that a spreadsheet shows).
COLUMNS = {
    "at": [
        (datetime(2026, 1, 2), "yyyy-mm-dd hh:mm", "2026-01-02 00:00"),
        (datetime(2026, 1, 2, 9, 30), "yyyy-mm-dd hh:mm", "2026-01-02 09:30"),
    ],
    "when": [(date(2026, 1, 2), "dd/mm/yyyy", "02/01/2026"), (2024, "General", "2024")],
    "count": [(7, "General", "7"), (7.123456, "0.0", "7.1")],
    "share": [(0.15, "0%", "15%"), (0.07125, "0.0%", "7.1%")],
    "postcode": [(2134, "00000", "02134"), (21341234, "00000\\-0000", "02134-1234")],
    "ratio": [(ERROR, "General", ERROR), (time(9, 30), "hh:mm", "09:30")],
}
EXPECTED = {
    "at": ["2026-01-02T00:00:00", "2026-01-02T09:30:00"],
    "when": ["2026-01-02", "2024"],
    "count": ["7", "7.123456"],
    "share": ["15%", "7.125%"],
    "postcode": ["02134", "02134-1234"],
    "ratio": [ERROR, "09:30:00"],
}
ROWS = [[(name, "General", name) for name in COLUMNS], *zip(*COLUMNS.values(), strict=True)]
CELLS = [(y, x, *cell) for y, row in enumerate(ROWS) for x, cell in enumerate(row)]


def xlsx(path):
    book = openpyxl.Workbook()
    for y, x, value, number_format, _ in CELLS:
        book.active.cell(y + 1, x + 1, value).number_format = number_format
    book.save(path)


def xls(path):
    sheet = (book := xlwt.Workbook()).add_sheet("Sheet")
    for y, x, value, number_format, _ in CELLS:
        if value == ERROR:
            sheet.row(y).set_cell_error(x, value)
        else:
            sheet.write(y, x, value, xlwt.easyxf(num_format_str=number_format))
    book.save(path)


def ods(path):
    book, table = odfdo.Document("spreadsheet"), odfdo.Table("Sheet")
    for y, x, value, number_format, shown in CELLS:
        if isinstance(value, time):
            value = datetime.combine(date.min, value) - datetime.min
        kind = "percentage" if "%" in number_format else None
        table.set_cell((x, y), odfdo.Cell("" if value == ERROR else value, shown, kind))
    table.append_row(odfdo.Row(width=1, repeated=1_000_000))
    book.body.clear()
    book.body.append(table)
    book.save(path)


@pytest.mark.parametrize("write", [xlsx, xls, ods])
def test_prompts_and_results_have_each_cell_as_its_own_type(tmp_path, write):
    write(path := tmp_path / "book")
    with open_source(path, {"template": "".join(f"{{{name}}}" for name in COLUMNS)}) as source:
        rows = [json.loads(line) for line in source.stream if line.strip()]
        write_csv(pq.read_table(source.table).to_reader(), written := io.BytesIO())
    assert {name: [str(row[name]) for row in rows] for name in COLUMNS} == EXPECTED
    lines = written.getvalue().decode().splitlines()[1:]
    assert lines == [",".join(row) for row in zip(*EXPECTED.values(), strict=True)]
    assert source.warnings == []


@pytest.mark.parametrize(
    ("value", "number_format", "expected"),
    [
        (0.15, "0.00%", "15.00%"),
        (-0.5, "0%;[Red]-0%", "-50%"),
        (15, '0" %"', "15%"),
        (1234.5, '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\)', 1234.5),
        (12345.0, "00.0E+00", 12345),
        (9.1e15, "0", 9_100_000_000_000_000),
        (7, '"ID-"0000', "ID-0007"),
        (123456, "000", "123456"),
        (612345678, '0#" "##" "##" "##" "##', "06 12 34 56 78"),
        (2134, "[<=99999]00000;00000\\-0000", "02134"),
        (21341234, "[<=99999]00000;00000\\-0000", "02134-1234"),
        (datetime(2026, 1, 2, 9), "yyyy-mm-dd", datetime(2026, 1, 2, 9)),
        (datetime(2026, 1, 2), '[$-x-sysdate]d" th "mmmm', date(2026, 1, 2)),
        (datetime(2026, 1, 2, 2, 30) - datetime(2026, 1, 1), "[h]:mm", "26:30:00"),
    ],
)
def test_a_number_format_adds_meaning_and_never_rounds(value, number_format, expected):
    assert repr(value_of(value, number_format)) == repr(expected)


def test_a_damaged_workbook_is_refused_by_name(tmp_path):
    xlsx(whole := tmp_path / "whole")
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(tmp_path / "cut.xlsx", "w") as cut:
        for name in source.namelist():
            cut.writestr(name, source.read(name)[: -80 if "sheet1" in name else None])
    with (
        pytest.raises(ValueError, match=r"Cannot read .*cut\.xlsx as a workbook"),
        open_source(tmp_path / "cut.xlsx", {"prompt_field": "at"}),
    ):
        pass


def test_a_formula_that_was_never_calculated_is_refused_with_its_cell(tmp_path):
    book = openpyxl.Workbook()
    for row in (["city", "prompt"], ["Oslo", '="Describe " & A2']):
        book.active.append(row)
    book.save(tmp_path / "made.xlsx")
    with (
        pytest.raises(ValueError, match="the formula in Sheet!B2 has no saved value"),
        open_source(tmp_path / "made.xlsx", {"prompt_field": "prompt"}),
    ):
        pass

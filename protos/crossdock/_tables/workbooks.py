"""Reads the sheets of .xlsx, .xlsm, .xls and .ods files, with each cell's number format."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import date, datetime, time, timedelta
from pathlib import Path
from typing import Any

import openpyxl
import xlrd
from openpyxl.cell.read_only import EMPTY_CELL
from openpyxl.styles.numbers import is_timedelta_format
from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel
from openpyxl.utils.escape import unescape

from crossdock._tables.cells import value_of

Rows = Iterator[list[Any]]
"""A sheet's rows from its first, of any lengths. An empty cell is None."""

# A number that is shown with a leading zero, or in groups like a postcode, and its decimals.
_PADDED = re.compile(r"-?([^\d.,]*(?:0\d|\d+[-)] ?\d)[\d ()-]*)(?:[.,](\d+))?")


def sheets_of(name: str, path: Path) -> dict[str, Rows]:
    """Each sheet by its title. A sheet is read only when its rows are asked for."""

    def checked(items: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from items
        except Exception as error:  # The libraries raise all kinds of errors for a damaged file.
            raise ValueError(
                f"Cannot read {name} as a workbook ({error}). Save it as .xlsx, with no password."
            ) from None

    return {title: checked(rows) for title, rows in checked(_sheets(path.read_bytes()))}


def _sheets(data: bytes) -> Iterator[tuple[str, Rows]]:
    if not data.startswith(b"PK"):
        book = xlrd.open_workbook(file_contents=data, formatting_info=True, logfile=io.StringIO())
        for sheet in book.sheets():
            yield sheet.name, ([_xls_value(book, c) for c in row] for row in sheet.get_rows())
    elif "content.xml" in zipfile.ZipFile(io.BytesIO(data)).namelist():
        import odfdo  # It is slow to import.

        for table in odfdo.Document(io.BytesIO(data)).body.tables:
            yield str(table.name), _ods_rows(table)
    else:
        opened = _open_xlsx(data, data_only=True)
        if not opened.worksheets:
            raise ValueError("it has no sheets, or is Strict Open XML")
        for each in opened.worksheets:
            yield each.title, _xlsx_rows(each, data)


def _open_xlsx(data: bytes, data_only: bool) -> Any:
    with warnings.catch_warnings(action="ignore"):  # They concern styles and extensions.
        return openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=data_only)


def _xlsx_cells(sheet: Any) -> Rows:
    sheet.reset_dimensions()  # Some programs state a smaller size than the sheet has.
    return sheet.iter_rows()  # type: ignore[no-any-return]


def _xlsx_rows(sheet: Any, data: bytes) -> Rows:
    rows, valueless = [], set[str]()
    with warnings.catch_warnings(action="ignore"):
        for row in _xlsx_cells(sheet):
            rows.append(list(map(_xlsx_value, row)))
            valueless.update(
                cell.coordinate
                for cell in row
                if cell.value is None and cell.data_type == "n" and cell is not EMPTY_CELL
            )
        # A script that writes formulas does not calculate them, so they would read as empty.
        for row in _xlsx_cells(_open_xlsx(data, data_only=False)[sheet.title]) if valueless else ():
            for cell in row:
                if cell.data_type == "f" and cell.coordinate in valueless:
                    raise ValueError(
                        f"the formula in {sheet.title}!{cell.coordinate} has no saved value; "
                        "a spreadsheet program calculates it"
                    )
    yield from rows


def _xlsx_value(cell: Any) -> Any:
    if isinstance(cell.value, str):
        return unescape(cell.value) or None
    return None if cell.value is None else value_of(cell.value, cell.number_format or "")


def _xls_value(book: Any, cell: Any) -> Any:
    value = cell.value
    number_format = book.format_map[book.xf_list[cell.xf_index].format_key].format_str or ""
    if cell.ctype == xlrd.XL_CELL_ERROR:
        return xlrd.error_text_from_code[value]
    if cell.ctype == xlrd.XL_CELL_BOOLEAN:
        return bool(value)
    if cell.ctype == xlrd.XL_CELL_DATE:
        epoch = MAC_EPOCH if book.datemode else WINDOWS_EPOCH
        value = from_excel(value, epoch, is_timedelta_format(number_format))
    return value_of(value, number_format)


def _ods_rows(table: Any) -> Rows:
    """A file repeats empty cells and rows up to the sheet's edge, so the last ones are left out."""
    empty_rows = 0
    for row in table.get_elements("descendant::table:table-row"):
        values: list[Any] = []
        empty_cells = 0
        for cell in row.get_elements("table:table-cell|table:covered-table-cell"):
            if (value := _ods_value(cell)) is None:
                empty_cells += cell.repeated or 1
            else:
                values += [None] * empty_cells + [value] * (cell.repeated or 1)
                empty_cells = 0
        if values:
            yield from [[]] * empty_rows + [values] * (row.repeated or 1)
        empty_rows = 0 if values else empty_rows + (row.repeated or 1)


def _ods_value(cell: Any) -> Any:
    """A cell holds the text that it shows, from which its number format follows."""
    value, kind = cell.value, cell.type
    shown = "\n".join(paragraph.inner_text for paragraph in cell.get_elements("text:p"))
    if value is None or value == "" or cell.get_attribute("calcext:value-type") == "error":
        return shown or None
    if shown in ("TRUE", "FALSE"):  # LibreOffice stores some truth values as numbers.
        return shown if kind == "string" else bool(value)
    if kind == "percentage":
        decimals = re.search(r"[.,](\d+)\s*%", shown)
        return value_of(value, f"0.{'0' * len(decimals[1] if decimals else '')}%")
    if kind == "float" and (padded := _PADDED.fullmatch(shown)):
        whole = "".join("0" if each.isdigit() else f"\\{each}" for each in padded[1])
        return value_of(value, f"{whole}.{'0' * len(padded[2] or '')}")
    if isinstance(value, timedelta) and not value.days:
        return (datetime.min + value).time()
    if isinstance(value, date) and not isinstance(value, datetime):
        value = datetime.combine(value, time())
    return value_of(value, "h" if ":" in shown else '0"%"' if shown.endswith("%") else "")

"""Records from an Excel workbook."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

from headscope.data.columns import Columns, Record, is_blank
from headscope.data.csv_records import TITLE_ROWS, find_header, under_header
from headscope.data.decoding import InputFile
from headscope.errors import HeadscopeError, first_line, warn

_LIMIT = 256 << 20  # bytes of XML; its strings are held in memory
_RESPELLING_FORMAT = re.compile(r"[%$€£¥]|00|\.0|E[+-]|\?/")


class Unreadable(NamedTuple):
    """A cell whose stored value is not what the sheet shows. It is refused only if it is used."""

    reason: str


def _value(cell: Any) -> Any:
    if cell.data_type == "e":
        return Unreadable(f"the error {cell.value}")
    if cell.value is None or isinstance(cell.value, str | bool):
        return cell.value and _unescaped(cell.value)
    if cell.is_date:
        return Unreadable(f"the date or time {cell.value}")
    if _RESPELLING_FORMAT.search(cell.number_format):
        return Unreadable(f"the number {cell.value} in the format {cell.number_format}")
    return cell.value


def _unescaped(value: str | bool) -> str | bool:
    return value if value is True else re.sub(r"(_x000D_|\r)\n?", "\n", str(value))


def _rows(sheet: Any) -> Iterator[list[Any]]:
    sheet.reset_dimensions()  # some programs store wrong ones
    for row in sheet.iter_rows():
        cells = [_value(cell) for cell in row]
        while cells and is_blank(cells[-1]):
            cells.pop()
        yield cells


def excel_records(file: InputFile, columns: Columns) -> Iterator[Record]:
    import openpyxl

    with file.binary() as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                if sum(member.file_size for member in archive.infolist()) > _LIMIT:
                    raise HeadscopeError(
                        f"{file} unpacks to over the limit of {_LIMIT >> 20} MB; save it as CSV"
                    )
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # about styles
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
            with closing(book):
                yield from _records(book, file, columns)
        except HeadscopeError:
            raise
        except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError, OSError) as error:
            raise HeadscopeError(
                f"{file} is not an Excel workbook, or is damaged ({first_line(error)}); unpack it "
                "if it is an archive, or save it as CSV or .xlsx"
            ) from error


def _records(book: Any, file: InputFile, columns: Columns) -> Iterator[Record]:
    tables, others = [], []
    for sheet in (sheet for sheet in book.worksheets if sheet.sheet_state == "visible"):
        top = list(islice(_rows(sheet), TITLE_ROWS))
        if header := find_header([[cells] for cells in top], columns):
            tables.append((sheet, header[0], columns.rank(top[header[0]])))
        else:
            others += [(sheet, start, (0, 0)) for start, cells in enumerate(top) if cells][:1]
    if not tables + others:
        return
    sheet, start, rank = max(tables + others, key=lambda table: table[2])
    if rivals := [
        repr(s.title) for s, _, r in tables if s is not sheet and r[0] >= min(2, rank[0])
    ]:
        warn(f"of {file}, the sheet {sheet.title!r} was read, and not {', '.join(rivals)}")
    rows = islice(_rows(sheet), start, None)
    yield from under_header(next(rows), rows, start, file, "name the column")

"""What format a file has, by its name and by its content, and the records in it."""

import json
import re
from collections.abc import Iterator
from typing import Literal, TypeAlias

from headscope.data.arrow_records import arrow_records, parquet_records
from headscope.data.columns import Columns, Record, plain
from headscope.data.csv_records import DELIMITERS, cells_in, csv_records
from headscope.data.decoding import InputFile
from headscope.data.excel_records import excel_records
from headscope.data.json_records import json_records
from headscope.errors import HeadscopeError, warn

Format: TypeAlias = Literal["text", "csv", "json", "parquet", "arrow", "excel"]
BY_SUFFIX: dict[str, Format] = {
    ".csv": "csv",
    ".tsv": "csv",
    ".tab": "csv",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".parquet": "parquet",
    ".arrow": "arrow",
    ".xlsx": "excel",
    ".xlsm": "excel",
}
_BY_MAGIC: dict[bytes, Format] = {b"PAR1\x15": "parquet", b"PK\x03\x04": "excel"}
BINARY = ("parquet", "arrow", "excel")
_NAME = re.compile(r"[A-Za-z_][\w.-]*|")


def format_of(file: InputFile, columns: Columns) -> Format:
    magic = file.first_bytes(8)
    if magic.startswith(b"\xd0\xcf\x11\xe0") or file.suffix in (".ods", ".xlsb", ".numbers"):
        raise HeadscopeError(f"cannot read this kind of workbook, {file}; save it as CSV or .xlsx")
    named = BY_SUFFIX.get(file.suffix)
    if binary := next((kind for start, kind in _BY_MAGIC.items() if magic.startswith(start)), None):
        return binary
    if named is not None:
        return named
    if _looks_like_json(file.opening):
        return "json"
    lines = [line for line in file.opening.split("\n")[:50] if line.strip()][:6]
    return "csv" if _looks_like_a_table(lines, columns, file) else "text"


def _looks_like_json(opening: str) -> bool:
    text = opening.lstrip()
    if not re.match(r'(\[\s*)*\{\s*"|\[\s*"', text):
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(text)
    except json.JSONDecodeError as error:  # the opening of a long file is cut somewhere
        return len(opening) > 10_000 and "\n" not in text[error.pos :].rstrip()
    except (ValueError, RecursionError):
        return False
    return not text[end:].partition("\n")[0].strip(", \t")


def _looks_like_a_table(lines: list[str], columns: Columns, file: InputFile) -> bool:
    if len(lines) < 2:
        return False
    if plain(lines[0]) == "prompt" and lines[0] == lines[0].lower():
        return True
    doubtful = None
    for delimiter in DELIMITERS:
        header, *rows = table = [cells_in(line, delimiter) for line in lines]
        for cells in table[:-1]:  # there may be titles
            if columns.rank(cells)[0] >= max(2, len(cells) / 2 * (delimiter != "\t")):
                return True
        # Prose has a space after its commas.
        is_names = all(_NAME.fullmatch(name.strip('"')) for name in lines[0].split(delimiter))
        if is_names and len(header) > 1:
            if columns.rank(header)[0]:
                return True
            if len(rows) > 1 and all(len(cells) == len(header) for cells in rows):
                doubtful = lines[0]
    if doubtful:
        warn(
            f"{file} is read as plain text, and looks like a table with the header "
            f"{doubtful[:80]!r}; if it is one, name its fields with --columns"
        )
    return False


def records_in(file: InputFile, kind: Format, columns: Columns) -> Iterator[Record]:
    """Plain text has a record a line. A file of a binary format must be unpacked."""
    if kind == "text":
        lines = enumerate(file.lines(), 1)
        return (Record.of(f"line {number}", line.removesuffix("\n")) for number, line in lines)
    if kind in ("parquet", "arrow"):
        return parquet_records(file) if kind == "parquet" else arrow_records(file)
    return {"csv": csv_records, "json": json_records, "excel": excel_records}[kind](file, columns)

"""Size validation of workbooks. A sheet loads as a dense grid from A1 to its last cell, which must fit in memory."""

import re
import zipfile
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import IO
from xml.etree.ElementTree import iterparse

from .. import limits
from ..errors import UnreadableFileError
from ..sources.discovery import Source
from .decoding import READ_BLOCK_BYTES, check_decompressed_size

NON_EMPTY_CELL_PATTERN = re.compile(rb"""[<:]c\s(?:[^>]*?\s)?r=["']([A-Z]{1,7})(\d{1,10})["'][^>]*(?<!/)>""")
ODS_TABLE_NAMESPACE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def check_workbook(source: Source, file: Path) -> None:
    """Raise UnreadableFileError if the workbook `file`, a local copy of `source`, is too large or too sparse."""
    if not zipfile.is_zipfile(file):  # .xls, a format that limits the sheet size itself
        return
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        check_decompressed_size(
            source.name, sum(member.file_size for member in members), source.size, limits.MAX_WORKBOOK_BYTES
        )
        for member in (member for member in members if member.filename.endswith(".xml")):
            with archive.open(member) as xml:
                for row_count, column_count, filled_count in (
                    _iter_ods_extents(xml) if member.filename == "content.xml" else [_measure_excel_sheet(xml)]
                ):
                    if row_count * column_count > max(limits.MAX_SHEET_CELLS, limits.MAX_SHEET_SPARSITY * filled_count):
                        raise UnreadableFileError(
                            f"{source.name} has a sheet that extends to row {row_count:,} and column {column_count:,}, "
                            f"with only {filled_count:,} cells filled.",
                            "Delete the cells that are far outside the table, or save it as CSV.",
                        )


def _measure_excel_sheet(xml: IO[bytes]) -> tuple[int, int, int]:
    """Return an Excel sheet's last row, last column and non-empty cell count. Its declared size may be wrong."""
    row_count, filled_count, column_labels, remainder = 0, 0, set[bytes](), b""
    while block := xml.read(READ_BLOCK_BYTES):
        complete_tags, _, remainder = (remainder[-READ_BLOCK_BYTES:] + block).rpartition(b">")
        if cells := NON_EMPTY_CELL_PATTERN.findall(complete_tags + b">"):
            labels, row_numbers = zip(*cells, strict=True)
            row_count, filled_count = max(row_count, *map(int, set(row_numbers))), filled_count + len(cells)
            column_labels.update(labels)
    column_numbers = (
        reduce(lambda number, letter: 26 * number + letter - ord("@"), label, 0) for label in column_labels
    )
    return row_count, max(column_numbers, default=0), filled_count


def _iter_ods_extents(xml: IO[bytes]) -> Iterator[tuple[int, int, int]]:
    """Yield the last row, last column and non-empty cell count of each OpenDocument sheet.

    Its cells have repeat counts instead of addresses.
    """
    row = column = row_count = column_count = filled_count = 0
    is_filled = False
    for _, element in iterparse(xml):
        tag = element.tag.removeprefix(ODS_TABLE_NAMESPACE)
        if tag.endswith("table-cell"):
            column += int(element.get(f"{ODS_TABLE_NAMESPACE}number-columns-repeated", 1))
            if any(name.endswith("}value-type") for name in element.attrib):
                column_count, filled_count, is_filled = max(column_count, column), filled_count + 1, True
        elif tag == "table-row":
            row += int(element.get(f"{ODS_TABLE_NAMESPACE}number-rows-repeated", 1))
            row_count, column, is_filled = row if is_filled else row_count, 0, False
            element.clear()
        elif tag == "table":
            yield row_count, column_count, filled_count
            row = row_count = column_count = filled_count = 0

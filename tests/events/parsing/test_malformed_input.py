"""Malformed rows affect only their own day, and error messages do not expose user data."""

import io
import random
import re
import zipfile

import polars as pl
import pytest
import xlsxwriter
from morrow.events.parsing.table_io import read_prediction_rows, read_user_ids
from morrow.events.readers import formats
from morrow.events.schema_inference import infer_settings
from morrow.events.settings import EventSettings
from morrow.workspace.errors import DataValidationError, UsageError

SMALL_LOG_SETTINGS = {"min_days": 3, "min_orders": 1}


def make_csv_bytes(harness, days, encoding="utf-8"):
    rows = pl.concat(harness.make_orders(day_number) for day_number in days).with_columns(city=pl.lit("Zürich"))
    return rows.write_csv(include_header=days[0] == 1).encode(encoding)


MALFORMED_ROWS = {
    "words": b"the export has failed\nno,such,table\n" * 20,
    "bytes": b"u1,\xff\xfe\x81,2024-03-04 10:00:00,1,\xe9\n" * 20,
    "noise": b'"\0\0\0" \xff\n' + random.Random(0).randbytes(5_000),
}


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
@pytest.mark.parametrize("kind", MALFORMED_ROWS)
def test_malformed_rows_appended_after_day_do_not_change_log(harness, other_harness, kind, encoding):
    harness.write_file("log.csv", make_csv_bytes(harness, [1, 2, 3]))
    other_harness.write_file("log.csv", make_csv_bytes(harness, [1, 2, 3], encoding) + MALFORMED_ROWS[kind])
    assert harness.validate_day(3, **SMALL_LOG_SETTINGS) == other_harness.validate_day(3, **SMALL_LOG_SETTINGS)
    assert harness.read_files() == other_harness.read_files()
    other_harness.write_file(
        "log.csv",
        make_csv_bytes(harness, [1, 2, 3], encoding)
        + MALFORMED_ROWS[kind]
        + b"\n"
        + make_csv_bytes(harness, [4], encoding),
    )
    with pytest.raises(DataValidationError, match=r"log.csv: \d+ of"):
        other_harness.validate_day(4, **SMALL_LOG_SETTINGS)


@pytest.mark.parametrize(
    ("name", "days", "tail"),
    [("log.csv", [1, 2, 3], b"u,A,31/02/2024\n" * 20), ("2024-03-03.csv", [1, 2, 3], MALFORMED_ROWS["words"])],
)
def test_malformed_tail_attributable_to_day_fails_validation(harness, name, days, tail):
    harness.write_file(name, make_csv_bytes(harness, days) + tail)
    with pytest.raises(DataValidationError, match="a date that cannot be read"):
        harness.validate_day(3, **SMALL_LOG_SETTINGS)


def test_malformed_batch_between_later_days_does_not_affect_earlier_day(harness, monkeypatch):
    monkeypatch.setattr(formats, "VALUES_PER_BATCH", 8 * 150)
    harness.write_file(
        "log.csv", make_csv_bytes(harness, [1, 2, 3, 4]) + b"u,A,31/02/2024\n" * 400 + make_csv_bytes(harness, [5])
    )
    assert harness.validate_day(3, **SMALL_LOG_SETTINGS).left_out == {}


def test_invalid_bytes_drop_row_only_in_mapped_column(harness):
    rows = [
        b"user_id,item_id,timestamp,note",
        "u,é\ufffd,2024-03-01,".encode(),
        b"u,B,2024-03-01,\xe9",
        b"ann\xe9,C,2024-03-01,",
    ]
    harness.write_file("log.csv", b"\n".join(rows))
    assert set(harness.ingest_through()["item_id"]) == {"é\ufffd", "B"}
    with pytest.raises(DataValidationError, match=r'(?s)not text in user_id \(line 4: "\*\*\*.*events.encoding'):
        harness.validate_day(1)


def make_xlsx(cell_address):
    buffer = io.BytesIO()
    with xlsxwriter.Workbook(buffer) as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", ["user_id", "ann"])
        sheet.write_blank("XFD1048575", None, book.add_format({"bold": True}))
        sheet.write(cell_address, "note")
    return buffer.getvalue()


def make_ods(gap):
    format_cell = '<t:table-cell o:value-type="string"><x:p>{}</x:p></t:table-cell>'.format
    empty = f'<t:table-cell t:number-columns-repeated="{gap}"/>'
    rows = [
        f"<t:table-row>{cells}</t:table-row>"
        for cells in (format_cell("user_id"), format_cell("ann"), empty + format_cell("note"))
    ]
    rows.insert(2, f'<t:table-row t:number-rows-repeated="{gap}"><t:table-cell/></t:table-row>')
    names = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "table", "text")
    )
    xml = f'<o:spreadsheet {names}><t:table t:name="a">{"".join(rows)}</t:table></o:spreadsheet>'
    for name in ("office", "table", "text"):
        xml = re.sub(rf"\b{'x' if name == 'text' else name[0]}:", f"{name}:", xml)
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr("content.xml", xml)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "make_workbook", "near", "far"),
    [("users.xlsx", make_xlsx, "Z100", "XFD1048576"), ("users.ods", make_ods, 20, 9_000)],
)
def test_oversized_sparse_sheet_is_rejected_before_loading(harness, name, make_workbook, near, far):
    assert read_user_ids(harness.write_file(name, make_workbook(near))).to_list() == ["ann"]
    with pytest.raises(UsageError, match=r"(?s)row (1,048,576|9,003) and column (16,384|9,001).*Delete the cells"):
        read_user_ids(harness.write_file(name, make_workbook(far)))


@pytest.mark.parametrize(
    ("last_row", "is_item"), [("Total,,12.5", False), ("Grand total:,2,$3", False), ("Total,toothpaste,3", True)]
)
def test_totals_row_is_dropped_from_catalog(harness, last_row, is_item):
    harness.write_file("log.csv", make_csv_bytes(harness, [1, 2, 3]) + b"Total,,,1234.5,\n")
    harness.options["items"] = "source/items.csv"
    harness.write_file("items.csv", f"item_id,category,price\nSUM,,1\nA,tea,2\n{last_row}\n")
    dropped_counts = harness.validate_day(3, **SMALL_LOG_SETTINGS).left_out
    assert harness.log.read_catalog(harness.get_day(3))["item_id"].to_list() == ["A", "SUM", *["Total"] * is_item]
    assert dropped_counts.get("a total of the rows above in the items table", 0) == (not is_item)


def test_missing_header_error_omits_file_contents(harness):
    log = harness.write_file("log.csv", "ann,product,2024-03-01 10:00\nbob,B,2024-03-01 11:00\n")
    calls = [
        harness.ingest_through,
        lambda: infer_settings(EventSettings(path=str(log))),
        lambda: read_prediction_rows(log, EventSettings()),
        lambda: read_user_ids(harness.write_file("_users.csv", "ann\nbob\n")),
    ]
    for call in calls:
        with pytest.raises((DataValidationError, UsageError), match="Begin the file with a header row") as error:
            call()
        assert not re.search(r"\b(ann|bob)\b", str(error.value))


def test_init_reports_all_missing_columns_in_one_error(harness):
    log = harness.write_file("log.csv", "Account Ref,sku,Placed On\nu,A,2024-03-01\n")
    with pytest.raises(UsageError, match=r'(?s)"Placed On".*--column user_id=NAME --column timestamp=NAME'):
        infer_settings(EventSettings(path=str(log)))

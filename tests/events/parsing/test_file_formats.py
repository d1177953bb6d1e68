"""Database exports, spreadsheets and manually edited files produce the same log as a clean CSV file."""

import bz2
import gzip
import io
import lzma
import time
import zipfile
from datetime import UTC, datetime
from decimal import Decimal

import polars as pl
import pyarrow as pa
import pytest
from morrow.events import limits
from morrow.events.parsing.table_io import read_prediction_rows, read_user_ids, write_table
from morrow.events.parsing.timestamps import parse_timestamps
from morrow.events.parsing.values import parse_numbers
from morrow.events.schema_inference import infer_settings
from morrow.events.settings import EventSettings
from morrow.workspace.errors import DataValidationError, UsageError

HEADER = "user_id,item_id,timestamp\n"
CLEAN_CSV = """user_id,item_id,timestamp,value,fulfilled,city
007,A,2024-03-05 08:00:00,1234.5,true,Zürich
7,B,2024-03-13 21:30:00,2.25,false,"São Paulo, SP"
"""
EXPECTED_ROWS = [
    ("007", "A", datetime(2024, 3, 5, 8, tzinfo=UTC), 1234.5, True, "Zürich"),
    ("7", "B", datetime(2024, 3, 13, 21, 30, tzinfo=UTC), 2.25, False, "São Paulo, SP"),
]
EUROPEAN_CSV = """Bestellungen März;;;;;

City; ITEM ID ;User-Id;Timestamp;Value;Fulfilled
Zürich;A;007;05.03.2024 08:00;1.234,50 €;ja
;;;;;
São Paulo, SP;B; 7 ;13.03.2024 21:30;2,25 €;nein
"""
AMERICAN_TSV = """user_id\titem_id\ttimestamp\tvalue\tfulfilled\tcity\tnote
007\tA\t3/5/2024 8:00 AM\t$1,234.50\tYes\tZürich\t7" frame
7\tB\t3/13/2024 9:30 PM\t$2.25\t0\tSão Paulo, SP
"""
TYPED_FRAME = pl.DataFrame(EXPECTED_ROWS, CLEAN_CSV.split("\n")[0].split(","), orient="row")


def capture_bytes(write):
    buffer = io.BytesIO()
    write(buffer)
    return buffer.getvalue()


def write_zip(buffer):
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("log.csv", CLEAN_CSV)


FILE_FORMATS = {
    "clean.csv": CLEAN_CSV,
    "bom.CSV": CLEAN_CSV.encode("utf-8-sig"),
    "crlf.csv": CLEAN_CSV.replace("\n", "\r\n"),
    "cr.csv": CLEAN_CSV.replace("\n", "\r"),
    "decomposed.csv": CLEAN_CSV.replace("ü", "u\u0308"),
    "european.csv": EUROPEAN_CSV.encode("cp1252"),
    "utf16.tsv": AMERICAN_TSV.encode("utf-16"),
    "pipes.txt": TYPED_FRAME.write_csv(separator="|"),
    "log.csv.gz": gzip.compress(CLEAN_CSV.encode()),
    "log.csv.1.bz2": bz2.compress(CLEAN_CSV.encode()),
    "log.jsonl.xz": lzma.compress(TYPED_FRAME.write_ndjson().encode()),
    "log.csv.zst": pa.compress(CLEAN_CSV.encode(), "zstd", asbytes=True),
    "log.zip": capture_bytes(write_zip),
    "log.parquet": capture_bytes(TYPED_FRAME.cast({"city": pl.Categorical, "value": pl.Decimal(8, 2)}).write_parquet),
}


@pytest.mark.parametrize("name", FILE_FORMATS)
def test_all_file_formats_produce_same_rows(harness, name):
    harness.write_file(name, FILE_FORMATS[name])
    assert harness.ingest_through().select(TYPED_FRAME.columns).rows() == EXPECTED_ROWS
    assert harness.read_row_errors() == []


@pytest.mark.parametrize(("item_id", "value"), [("A", "2,50 €"), ("A", "2,50\xa0€"), ("“Müsli™” 5°", "2,50€")])
def test_windows_1252_with_symbols_on_every_row_is_read(harness, item_id, value):
    rows = "".join(f"u{index};{item_id};2024-03-01;{value}\n" for index in range(200))
    harness.write_file("log.csv", f"user_id;item_id;timestamp;value\n{rows}".encode("cp1252"))
    assert harness.ingest_through().select("item_id", "value").rows() == [(item_id, 2.5)] * 200


@pytest.mark.parametrize(("item_id", "encoding"), [("Φρέσκο γάλα €", "cp1253"), ("牛乳パン", "cp932")])
def test_other_encodings_are_not_read_as_windows_1252(harness, item_id, encoding):
    rows = "".join(f"u{index},{item_id},2024-03-01\n" for index in range(200))
    harness.write_file("log.csv", (HEADER + rows).encode(encoding))
    with pytest.raises(DataValidationError, match=r"events\.encoding"):
        harness.validate_day(1)


def test_ids_are_parsed_as_strings(harness):
    users = ["007", "7", "NA", "9007199254740993", ""]
    harness.write_file("log.csv", HEADER + "".join(f"{user},A,2024-03-01 10:00:0{i}\n" for i, user in enumerate(users)))
    assert harness.ingest_through()["user_id"].to_list() == [*users[:4], None]


def test_numeric_ids_preserve_precision(harness):
    harness.write_file("a.jsonl", '{"user_id": 9007199254740993, "item_id": 1, "timestamp": 1709287200}\n')
    floats = pl.DataFrame({"user_id": [17850.0, float("nan")], "item_id": [Decimal(2)] * 2, "timestamp": 1709287300})
    harness.write_file("b.parquet", capture_bytes(floats.write_parquet))
    assert harness.ingest_through().select("user_id", "item_id").rows() == [
        ("9007199254740993", "1"),
        (None, "2"),
        ("17850", "2"),
    ]


def test_zero_fraction_is_stripped_only_if_all_ids_have_it(harness):
    harness.write_file("log.csv", HEADER + "17850.0,1.0,2024-03-01\n,1.5,2024-03-01\n")
    assert set(harness.ingest_through().select("user_id", "item_id").rows()) == {("17850", "1.0"), (None, "1.5")}


@pytest.mark.parametrize(
    "text",
    [
        *("2024-03-13T21:30:00Z", "2024-03-13 23:30:00+02", "2024-03-13T16:30:00.000-05:00", "2024-03-13 22:30"),
        *("2024/03/13 22:30:00", "13/03/2024 22:30", "3/13/24 10:30 pm", "13-Mar-2024 22:30", "20240313223000"),
        *("March 13, 2024 10:30 PM", "Wed, 13 Mar 2024 21:30:00 GMT", "2024-03-13 21:30:00 UTC", "45364.9375"),
        *("1710365400", "1710365400.0", "1710365400000", "1710365400000000", "1710365400000000000"),
    ],
)
def test_timestamp_formats_are_parsed(text):
    interpretations = parse_timestamps(pl.Series([text]), EventSettings(source_timezone="Europe/Berlin")).row(0)
    assert set(interpretations) - {None} == {datetime(2024, 3, 13, 21, 30, tzinfo=UTC)}


@pytest.mark.parametrize("text", ["31/02/2024", "2024-13-01", "2024-03-01 25:00", "soon", "12", "1e300", "0001-01-01"])
def test_invalid_timestamps_parse_as_null(text):
    assert parse_timestamps(pl.Series([text]), EventSettings()).row(0) == (None, None)


def test_timestamp_format_parses_custom_pattern(harness):
    harness.options["timestamp_format"] = "%Hh%M %d~%m~%Y"
    harness.write_file("log.csv", HEADER + "u,A,08h15 05~03~2024\n")
    assert harness.ingest_through()["timestamp"].item() == datetime(2024, 3, 5, 8, 15, tzinfo=UTC)


def test_iso_and_epoch_timestamps_produce_same_partitions_across_dst(harness, other_harness, monkeypatch):
    seconds = range(1709960400, 1709960400 + 71 * 3600, 1800)  # from midnight on 9 March in New York
    timestamp_columns = [
        [datetime.fromtimestamp(s, UTC).isoformat() for s in seconds],
        seconds,
        [s * 1000 for s in seconds],
    ]
    logs = []
    try:
        for target_harness, zone, timestamps in zip(
            (harness, other_harness, harness), ("Asia/Tokyo", "UTC", "America/Lima"), timestamp_columns, strict=True
        ):
            monkeypatch.setenv("TZ", zone)
            time.tzset()
            target_harness.options = {"timezone": "America/New_York", "mirror": True}
            target_harness.write_file("log.csv", HEADER + "".join(f"u,A,{value}\n" for value in timestamps))
            assert target_harness.ingest_through()["day"].value_counts().sort("day")["count"].to_list() == [48, 46, 48]
            logs.append(target_harness.read_files())
    finally:
        monkeypatch.undo()
        time.tzset()
    assert logs[0] == logs[1] == logs[2]


def test_nonexistent_and_ambiguous_local_times_are_retained(harness):
    harness.options["timezone"] = "America/New_York"
    harness.write_file("log.csv", HEADER + "u,A,2024-03-10 02:30:00\nu,A,2024-11-03 01:30:00\n")
    assert harness.ingest_through()["hour"].to_list() == [3, 1]


def test_ambiguous_date_requires_timestamp_format(harness):
    harness.write_file("log.csv", HEADER + "u,A,05/05/2020\n\nu,A,05/10/2020\n")
    with pytest.raises(DataValidationError, match=r'(?s)log.csv.*line 4: "05/10/2020".*events.timestamp_format'):
        harness.ingest_through()
    for order, day in (("day-first", "2020-10-05"), ("month-first", "2020-05-10")):
        harness.options["timestamp_format"] = order
        assert harness.ingest_through()["day"].cast(str).to_list() == ["2020-05-05", day]


@pytest.mark.parametrize(
    ("text", "point", "comma"),
    [
        *(("1,234", 1234, 1.234), ("0,125", None, 0.125), ("1,23,456.5", 123456.5, None), ("1'234.5", 1234.5, None)),
        *(("(£3.50)", -3.5, None), ("1 234,5 EUR", None, 1234.5), ("R$ 5", 5, 5), ("1,2,3", None, None)),
        *(("inf", None, None), ("\uff11\uff0e\uff15", 1.5, None), ("5%", None, None)),
    ],
)
def test_numbers_are_parsed_with_each_decimal_separator(text, point, comma):
    assert parse_numbers(pl.Series([text]), assume_decimal_point=False).row(0) == (point, comma)


def test_ambiguous_number_requires_inferred_or_configured_separator(harness):
    log = "user_id;item_id;timestamp;value\nu;A;2024-03-01;1.234\n"
    harness.write_file("log.csv", log)
    with pytest.raises(DataValidationError, match=r'(?s)line 2: "1.234".*events.decimal'):
        harness.validate_day(1, min_days=3, max_unreadable=1)
    harness.write_file("log.csv", log + "u;B;2024-03-01;2,5\n")
    assert harness.ingest_through()["value"].to_list() == [1234, 2.5]
    harness.options["decimal"] = "."
    harness.write_file("log.csv", log)
    assert harness.ingest_through()["value"].to_list() == [1.234]


def test_malformed_rows_are_counted_with_line_numbers(harness):
    rows = ['u,"A\nB",2024-03-01', "", "u,A,2024-03-01,more", "u,,2024-03-01", "u,A,31/02/2024", HEADER.strip()]
    harness.write_file("log.csv", "A title\n" + HEADER + "\n".join([*rows, "1.23E+15,A,2024-03-01\n"]))
    assert harness.ingest_through().height == 1
    assert harness.read_row_errors() == [
        ("fields", 1, 6),
        ("missing", 1, 7),
        ("time", 1, 8),
        ("header", 1, 9),
        ("rounded", 1, 10),
    ]


def test_unterminated_quote_is_rejected(harness):
    harness.write_file("log.csv", 'user_id,item_id,timestamp,note\nu,A,2024-03-01,"open\nu,B,2024-03-01,x\n')
    with pytest.raises(DataValidationError, match=r"quote that is never closed \(line 2"):
        harness.validate_day(1)


def test_jsonl_reads_late_keys_and_counts_malformed_lines(harness):
    line = '{"User ID": "u", "item_id": "%s", "timestamp": "2024-03-01"%s}\n'
    harness.write_file("log.jsonl", line % ("A", ', "tags": [1]') + '\n{"User\n' + line % ("B", ', "city": "Oslo"'))
    assert harness.ingest_through()["city"].to_list() == [None, "Oslo"]
    assert harness.read_row_errors() == [("json", 1, 3)]


def test_missing_column_error_lists_file_columns(harness):
    harness.write_file("log.csv", "Customer,item_id,timestamp\nu,A,2024-03-01\n")
    with pytest.raises(DataValidationError, match=r'no column for user_id. Its columns are "Customer", "item_id"'):
        harness.ingest_through()
    harness.options["columns"] = {"user_id": "customer", "value": "Amount"}
    with pytest.raises(UsageError, match=r'"Amount".*The columns are "Customer"'):
        harness.ingest_through()


def test_unmapped_columns_are_not_stored(harness):
    harness.options["extra"] = ["Loyalty Points", "zip"]
    harness.write_file(
        "log.csv", "user_id,item_id,timestamp,email,loyalty points,zip\nu,A,2024-03-01,ann@example.com,12,01234\n"
    )
    assert harness.ingest_through().select("extra_loyalty_points", "extra_zip").row(0) == (12.0, "01234")
    for name, content in (harness.read_files("data") | harness.read_files(".morrow")).items():
        text = str(pl.read_parquet(content).rows()) if name.endswith(".parquet") else content.decode("latin-1")
        assert "example.com" not in text


LONG_TEXTS = {"user_id": 1, "timestamp": pl.int_range(50_000), "item_id": pl.lit("A" * 50_000, pl.Categorical)}
INVALID_FILES = {
    "line.csv": (lambda: HEADER + "u" * (limits.MAX_LINE_CHARACTERS + 1) + "\n", "line 2 is longer"),
    "field.csv": (lambda: HEADER + "u," + "A" * (limits.MAX_FIELD_BYTES + 1) + ",2024-03-01\n", "limit of 1,000 bytes"),
    "wide.csv": (lambda: HEADER.strip() + ",c" * limits.MAX_COLUMNS + "\n", "1,003 columns"),
    "bomb.csv.gz": (
        lambda: gzip.compress(HEADER.encode()) + gzip.compress(b"u,A,1\n" * 1_000_000) * 900,
        "decompresses",
    ),
    "days.csv": (lambda: HEADER + "".join(f"u,A,{10**9 + 86400 * d}\n" for d in range(4000)), "different days"),
    "cut.csv.gz": (lambda: gzip.compress(CLEAN_CSV.encode())[:-20], "corrupt"),
    "cut.csv.zst": (lambda: b"not zstd", "corrupt"),
    "cut.parquet": (lambda: FILE_FORMATS["log.parquet"][:-20], "corrupt"),
    "long.parquet": (lambda: capture_bytes(pl.select(**LONG_TEXTS).write_parquet), "over 1 GB of text"),
    "binary.csv": (lambda: bytes(range(256)) * 40, "not text"),
    "twice.csv": (lambda: "user_id,item_id,timestamp,item_id\nu,A,2024-03-01,B\n", "two columns"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_corrupt_and_oversized_files_are_rejected(harness, name):
    content, message = INVALID_FILES[name]
    harness.write_file(name, content())
    with pytest.raises(DataValidationError, match=f"{name}.*{message}"):
        harness.validate_day(1)
    assert not harness.workspace.log_directory.exists()


def test_read_rows_preserves_order_and_duplicates(harness):
    path = harness.write_file(
        "rows.csv", "timestamp;Item ID;user_id\n2024-03-02T03:00Z;B;007\n2024-03-01;A;\n2024-03-01;A;\n"
    )
    rows = read_prediction_rows(path, EventSettings(timezone="America/New_York"))
    assert rows.drop("timestamp").rows() == [("007", "B", harness.get_day(1)), *[(None, "A", harness.get_day(1))] * 2]
    with pytest.raises(UsageError, match='line 2: "later"'):
        read_prediction_rows(harness.write_file("rows.csv", HEADER + "u,A,later\n"), EventSettings())


def test_read_users_accepts_workbook_and_single_column(harness):
    workbook = capture_bytes(lambda file: pl.DataFrame({"Customer ID": [17850, 7]}).write_excel(file, position="B3"))
    assert read_user_ids(harness.write_file("users.xlsx", workbook)).to_list() == ["17850", "7"]
    assert read_user_ids(harness.write_file("users.csv", "user_id\n007\nNA\n")).to_list() == ["007", "NA"]
    assert read_user_ids(harness.write_file("users.csv", "user_id\n")).to_list() == []


def test_write_table_escapes_formulas(tmp_path):
    write_table(pl.DataFrame({"source": ["=1+1", "@SUM(A1)", "-5", "007"], "score": -1.5}), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text().split()[1:] == ["'=1+1,-1.5", "'@SUM(A1),-1.5", "-5,-1.5", "007,-1.5"]
    with pytest.raises(UsageError, match="must end in"):
        write_table(pl.DataFrame(), tmp_path / "out.xml")


def test_data_row_is_not_detected_as_header(harness):
    users = harness.write_file("users.csv", "user_id,role,type\n1,admin,guest\n2,user,customer\n")
    assert read_user_ids(users).to_list() == ["1", "2"]
    with pytest.raises(UsageError, match='Its columns are "id", "type"'):
        read_user_ids(harness.write_file("users.csv", "id,type\n1,guest\n2,customer\n3,staff\n"))
    with pytest.raises(UsageError, match='Its columns are "user_id", "a", "b"'):
        read_prediction_rows(
            harness.write_file("rows.csv", "user_id,a,b\nuser,item,date\nu,A,2024-03-01\n"), EventSettings()
        )


def test_write_table_does_not_escape_ids(tmp_path):
    ids = ["@alice", "+k3/Zw==", "+44 20 79"]
    write_table(pl.DataFrame({"user_id": ids, "item_id": ids}), tmp_path / "out.csv")
    assert pl.read_csv(tmp_path / "out.csv").rows() == list(zip(ids, ids, strict=True))


def test_ambiguous_two_digit_year_requires_timestamp_format(harness):
    path = harness.write_file("log.csv", HEADER + "u,A,24-03-05 10:00\nu,A,24-03-06 10:00\n")
    assert infer_settings(EventSettings(path=str(path))).timestamp_format is None
    with pytest.raises(DataValidationError, match=r'(?s)line 2: "24-03-05 10:00".*events.timestamp_format'):
        harness.ingest_through()
    for date_format, expected_day in (("%y-%m-%d", "2024-03-05"), ("day-first", "2005-03-24")):
        assert str(read_prediction_rows(path, EventSettings(timestamp_format=date_format))["day"][0]) == expected_day


@pytest.mark.parametrize("date_format", ["{:02}/03/24", "03/{:02}/24", "{}.03.24"])
def test_trailing_two_digit_year_is_inferred(harness, date_format):
    path = harness.write_file("log.csv", HEADER + "".join(f"u,A,{date_format.format(day)}\n" for day in range(1, 15)))
    assert read_prediction_rows(path, EventSettings())["day"].to_list() == [
        harness.get_day(day) for day in range(1, 15)
    ]


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.jsonl", "out.parquet"])
def test_write_table_streams_batches_atomically(tmp_path, name):
    rows = pl.DataFrame({"user_id": ["007", "b", "c"], "rank": [1, 2, 3]})
    write_table(rows.iter_slices(2), tmp_path / name)
    with pytest.raises(ZeroDivisionError):
        write_table((rows.head(1 // count) for count in (1, 0)), tmp_path / name)
    assert read_user_ids(tmp_path / name).to_list() == ["007", "b", "c"]
    assert [file.name for file in tmp_path.iterdir()] == [name]

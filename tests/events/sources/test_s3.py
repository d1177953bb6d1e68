"""A log on S3-compatible storage, served by a local server that the test starts."""

import gzip
import io
import threading
import zipfile
from dataclasses import dataclass, field

import boto3
import pytest
from morrow.events.errors import SourceUnavailableError
from morrow.events.ingestion.completeness import list_complete_days
from morrow.events.sources import s3
from morrow.events.sources.discovery import find_sources
from morrow.workspace.errors import UsageError
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import make_server

STATUS_BY_ERROR_CODE = {"ExpiredToken": 400, "AccessDenied": 403, "InternalError": 500, "timeout": 500}


@dataclass
class FaultyS3Application:
    """moto's WSGI application. It answers `failure_count` requests that match `request_suffix` with `error_code`."""

    request_suffix: str = ""  # the end of "METHOD /path prefix", where `prefix` is that of a listing
    error_code: str = "ExpiredToken"
    failure_count: int = 0
    stop_event: threading.Event = field(default_factory=threading.Event)
    moto_application = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ, start_response):
        request = Request(environ)
        request_line = f"{request.method} {request.path} {request.args.get('prefix', '')}".strip()
        if not self.failure_count or not request_line.endswith(self.request_suffix):
            return self.moto_application(environ, start_response)
        self.failure_count -= 1
        if self.error_code == "timeout":
            self.stop_event.wait(300)
        body = f"<Error><Code>{self.error_code}</Code><Message>{self.error_code}</Message></Error>"
        return Response(body, STATUS_BY_ERROR_CODE[self.error_code])(environ, start_response)


@pytest.fixture
def application():
    return FaultyS3Application()


@pytest.fixture
def s3_client(application, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "test")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "none"))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    # Only Morrow retries a request, without a delay.
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    monkeypatch.setattr(s3.StrictS3FileSystem, "retries", 1)
    monkeypatch.setattr(s3, "RETRY_DELAYS_SECONDS", (0, 0))
    server = make_server("127.0.0.1", 0, application, threaded=True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield boto3.client("s3", endpoint_url=f"http://127.0.0.1:{server.port}", region_name="us-east-1")
    application.stop_event.set()
    server.shutdown()
    server.server_close()


@pytest.fixture
def s3_harness(harness, s3_client):
    """Return a harness whose log is the 100 rows in s3://faults/log/day/a.zip. zipfile suppresses a read's OSError."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("a.csv", harness.make_orders(1).write_csv())
    s3_client.create_bucket(Bucket="faults")
    s3_client.put_object(Bucket="faults", Key="log/day/a.zip", Body=buffer.getvalue())
    harness.options = {"path": "s3://faults/log", "s3_endpoint": s3_client.meta.endpoint_url}
    return harness


def test_bucket_and_directory_produce_same_log(harness, other_harness, s3_client):
    def upload_day(day_number, rows):
        content = gzip.compress(rows.write_csv().encode())
        s3_client.put_object(Bucket="shop", Key=f"log/day={harness.get_day(day_number)}/part.csv.gz", Body=content)
        other_harness.write_file(f"{harness.get_day(day_number)}.csv", rows)

    s3_client.create_bucket(Bucket="shop")
    for day_number in (1, 2):
        upload_day(day_number, harness.make_orders(day_number))
    s3_client.put_object(Bucket="shop", Key="log/day=2024-03-02/_SUCCESS", Body=b"")
    harness.options = {"path": "s3://shop/log/", "s3_endpoint": s3_client.meta.endpoint_url}
    assert list_complete_days(harness.workspace, harness.settings) == [harness.get_day(1), harness.get_day(2)]
    assert harness.ingest_through(2).height == 200

    upload_day(2, harness.make_orders(2, 90))
    harness.options["path"] = "s3://shop/log/*/*.gz"
    assert harness.ingest_through(2).equals(other_harness.ingest_through(2))


def test_missing_bucket_error_includes_url(harness, s3_client):
    harness.options = {"path": "s3://nothing/log", "s3_endpoint": s3_client.meta.endpoint_url}
    with pytest.raises(UsageError, match="s3://nothing/log"):
        harness.ingest_through(1)


@pytest.mark.parametrize("error_code", STATUS_BY_ERROR_CODE)
def test_failed_read_is_retried(s3_harness, application, monkeypatch, error_code):
    if error_code == "timeout":
        monkeypatch.setattr(s3.StrictS3FileSystem, "read_timeout", 5)
    application.request_suffix, application.error_code = "GET /faults/log/day/a.zip", error_code
    application.failure_count = 1
    assert s3_harness.ingest_through(1).height == 100
    assert application.failure_count == 0


@pytest.mark.parametrize("error_code", ["ExpiredToken", "AccessDenied"])
@pytest.mark.parametrize(
    ("path", "request_suffix"),
    [
        ("log", "GET /faults/log/day/a.zip"),
        ("log", " log/"),
        ("log/*/*.zip", " log/day/"),
        ("log/day/a.zip", "HEAD /faults/log/day/a.zip"),
    ],
)
def test_outage_is_not_cached_or_read_as_absence(s3_harness, application, path, request_suffix, error_code):
    s3_harness.options["path"] = f"s3://faults/{path}"
    application.request_suffix, application.error_code, application.failure_count = request_suffix, error_code, 1_000
    with pytest.raises(SourceUnavailableError, match=r"s3://faults/log.* cannot be read") as error_info:
        s3_harness.ingest_through(1)
    assert isinstance(error_info.value, OSError), "a run retries only a stage that raises an OSError"
    application.failure_count = 0
    assert s3_harness.ingest_through(1).height == 100


@pytest.mark.parametrize("path", ["log", "log/", "log/*", "log/**", "log/*/*", "log/d*", ""])
def test_directory_keys_are_skipped(harness, s3_client, path):
    s3_client.create_bucket(Bucket="console")
    for key in ("log/", "log/day/", "log/day/a.csv", "log/day/b.csv/", "log/draft/"):
        s3_client.put_object(Bucket="console", Key=key, Body=b"")
    harness.options = {"s3_endpoint": s3_client.meta.endpoint_url}
    arguments = f"s3://console/{path}", harness.workspace.root, harness.settings
    assert [source.path for source in find_sources(*arguments)] == ["console/log/day/a.csv"]
    assert find_sources(*arguments, markers_only=True) == []

"""Credentials in git-tracked files are rejected, and the error message does not contain them."""

import pytest
from morrow.flows.credentials import reject_credentials_in_remotes
from morrow.flows.settings import compose_settings, load_settings
from morrow.workspace.errors import UsageError
from morrow.workspace.paths import Workspace


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("registry.uri", "postgresql://ann:hunter2@db/mlflow"),
        ("registry.uri", "postgresql://$USER:hunter2@db/mlflow"),
        ("registry.uri", "postgresql://ann:a/b@hunter2@db/mlflow"),
        ("registry.uri", "postgresql://ann:${A}hunter2@db/mlflow"),
        ("registry.uri", "postgresql://db/mlflow?user=ann&password=hunter2"),
        ("schedule.server", "https://hunter2@prefect/api"),
        ("archive.remote", "s3://key:hunter2@bucket/morrow"),
        ("events.path", "s3://bucket/log?X-Amz-Signature=hunter2"),
        ("events.tables.prices", "s3://:hunter2@bucket/prices"),
        ("approval.webhook", "https://chat.example/services/hunter2"),
        ("approval.webhook", "http://localhost.example/hunter2"),
    ],
)
def test_compose_rejects_url_with_credential(name, url):
    with pytest.raises(UsageError, match=f"{name} holds a credential") as error_info:
        compose_settings({name: url})
    assert "hunter2" not in str(error_info.value)


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("registry.uri", "$MLFLOW"),
        ("registry.uri", "postgresql://ann@db:5432/mlflow"),
        ("registry.uri", "postgresql://ann:$PASSWORD@db/mlflow?sslmode=require"),
        ("registry.uri", "postgresql://db/mlflow?password=${PASSWORD}"),
        ("registry.uri", "https://${USER}:${PASSWORD}@mlflow"),
        ("schedule.server", "http://prefect:4200/teams/a@b/api"),
        ("archive.remote", "ssh://ann@backup:22/morrow"),
        ("events.path", "s3://bucket/exports/10:30@shop/*.csv"),
        ("approval.webhook", "$MORROW_WEBHOOK"),
        ("approval.webhook", "http://127.0.0.1:9000/hook"),
    ],
)
def test_compose_preserves_url_without_credential(name, url):
    section, key = name.split(".")
    assert compose_settings({name: url}).model_dump()[section][key] == url


def test_load_rejects_credential_in_edited_params_file(tmp_path):
    workspace = Workspace(tmp_path)
    workspace.marker.write_text('{"format": 1}')
    workspace.params_path.write_text("registry: {uri: 'http://ann:hunter2@mlflow'}")
    with pytest.raises(UsageError, match=r"registry\.uri holds a credential"):
        load_settings(workspace)


def test_secret_keys_in_committed_dvc_config_are_rejected():
    reject_credentials_in_remotes(
        {"archive": {"url": "ssh://ann@backup/morrow", "ask_password": "true", "keyfile": "id"}}
    )
    with pytest.raises(UsageError, match="--local"):
        reject_credentials_in_remotes({"archive": {"url": "s3://bucket", "secret_access_key": "hunter2"}})

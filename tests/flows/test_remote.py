import os
import subprocess
import sys

import pytest
from dvc.config import Config
from morrow.flows.storage.remote_config import set_remote


@pytest.mark.parametrize(("overrides", "expected"), [({}, "true"), ({"AWS_EC2_METADATA_DISABLED": "false"}, "false")])
def test_ec2_metadata_is_disabled_unless_user_enables_it(overrides, expected):
    env = {name: value for name, value in os.environ.items() if name != "AWS_EC2_METADATA_DISABLED"} | overrides
    script = "import os, morrow.workspace; print(os.environ['AWS_EC2_METADATA_DISABLED'])"
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True).strip() == expected


def test_endpoint_is_set_only_for_s3_remote(tmp_path):
    def configure_and_get_endpoint(remote):
        with Config(str(tmp_path)).edit("repo") as config:
            set_remote(config, remote, "http://127.0.0.1:9000")
        return Config(str(tmp_path))["remote"]["archive"].get("endpointurl")

    assert configure_and_get_endpoint("s3://shop/morrow") == "http://127.0.0.1:9000"
    assert configure_and_get_endpoint(str(tmp_path / "archive")) is None

"""Workspace paths, locks and the model registry.

Every other package imports this one first, so it disables the libraries' telemetry.
"""

import os

os.environ.update(
    DO_NOT_TRACK="1",
    DVC_NO_ANALYTICS="1",
    GX_ANALYTICS_ENABLED="false",
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
)
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
# MLflow would print its server's URL with each version, and the URL may contain a password.
os.environ["MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT"] = "true"
# Without credentials, botocore would query the EC2 instance metadata service, which the user did not configure.
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")

"""Export a version as an MLflow model that contains the version's files and no pickle."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import mlflow.pyfunc
from mlflow.models import ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema

from ...events.columns import Column
from ...workspace.digests import write_digests
from ...workspace.file_tree import load_file_tree
from ...workspace.files import link_tree, write_bytes_atomically
from ..scoring.models import ObjectivesSummary

if TYPE_CHECKING:
    from ..version import Version


def export_mlflow_model(version_directory: Path, destination: Path) -> None:
    """Write the version in `version_directory` as an MLflow model to the directory `destination`.

    `version_directory` may already be the model's `artifacts/version`.
    """
    link_tree(version_directory, destination / "artifacts" / "version")
    with tempfile.TemporaryDirectory() as temporary_directory:
        # MLflow names an artifact after its directory and copies the contents, so it is given an empty one.
        (placeholder := Path(temporary_directory, "version")).mkdir()
        mlflow.pyfunc.save_model(
            str(model_directory := Path(temporary_directory, "model")),
            python_model=str(Path(__file__).with_name("mlflow_model.py")),
            artifacts={"version": str(placeholder)},
            signature=_build_signature(version_directory),
            # Morrow is not listed: pip would look its name up in the public index, where it is another project's.
            pip_requirements=[f"mlflow=={mlflow.__version__}"],
        )
        files = {name: data for name, data in load_file_tree(model_directory).items() if "__pycache__" not in name}
    for name, content in files.items():
        write_bytes_atomically(destination / name, content)
    # Loading the model adds files that change, such as bytecode.
    write_digests(destination, ("artifacts/version/", *files))


def load_mlflow_model(package_directory: Path) -> Version:
    """Load the version in `package_directory` through `mlflow.pyfunc.load_model`, as an MLflow client does."""
    return mlflow.pyfunc.load_model(str(package_directory), suppress_warnings=True).unwrap_python_model().version


def _build_signature(version_directory: Path) -> ModelSignature:
    """Declare ids as strings, or MLflow's server reads `007` as 7. MLflow drops any column that is not declared."""
    summary = ObjectivesSummary.model_validate_json((version_directory / "objectives" / "summary.json").read_bytes())
    context = [ColSpec(AnyType(), name, required=False) for name in sorted(summary.context.request_columns)]
    ids = [ColSpec("string", Column.USER_ID), ColSpec("string", Column.ITEM_ID, required=False)]
    return ModelSignature(Schema([*ids, *context]))

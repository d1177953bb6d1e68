"""A version as an MLflow model."""

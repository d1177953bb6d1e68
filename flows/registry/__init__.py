"""Decisions about versions, and their copies in MLflow."""

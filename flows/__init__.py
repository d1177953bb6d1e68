"""Prefect flows, stage entry points, git and DVC, and the command line."""

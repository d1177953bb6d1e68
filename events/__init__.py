"""Canonical column names, and the parsing, validation and partitioning of event logs."""

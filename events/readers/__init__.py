"""Readers that turn a file of any format into batches of raw values."""

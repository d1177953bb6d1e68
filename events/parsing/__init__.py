"""Parsing of raw values into typed, content-addressed fragments."""

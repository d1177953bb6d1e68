"""Candidate retrieval."""

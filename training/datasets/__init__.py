"""Labelled training examples."""

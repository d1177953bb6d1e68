"""Metrics with intervals, and the models that store them."""

"""Fitting of the objectives' weights and the scroll model."""

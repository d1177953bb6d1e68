"""Fitting of the objectives' boosted trees."""

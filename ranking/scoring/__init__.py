"""Objective predictions, and their combination into one score."""

"""Evaluation of versions on a day that they were not trained on."""

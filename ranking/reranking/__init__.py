"""From scored candidates to lists and pages."""

"""Feature groups that need no fitting."""

"""The checks that turn an evaluation into a verdict."""

"""The `morrow` command line."""

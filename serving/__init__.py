"""The HTTP server and its request log."""

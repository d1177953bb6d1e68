"""A `sitecustomize` module that logs each Python process and blocks its non-loopback connections."""

import json
import os
import sys


def log_event(event, **details):
    with open(os.environ["CONNECTIONS"], "a") as file:  # noqa: PTH123
        file.write(json.dumps({"event": event, "argv": sys.orig_argv, **details}) + "\n")


def block_external_connections(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.sendmsg") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    is_loopback = host in (None, "127.0.0.1", b"127.0.0.1", "::1", "localhost")
    log_event("allowed" if is_loopback else "blocked", host=repr(host))
    if not is_loopback:
        raise OSError(f"Host {host!r} is not a loopback address")


log_event("started")
sys.addaudithook(block_external_connections)

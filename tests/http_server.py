"""An HTTP server on a thread of the test process."""

import threading
from contextlib import contextmanager

import httpx
from morrow.serving.server import create_http_server


@contextmanager
def start_server(app, listener):
    """Serve `app` on the socket `listener`, and yield the Uvicorn server and a client for it."""
    server, port = create_http_server(app), listener.getsockname()[1]
    (thread := threading.Thread(target=server.run, args=([listener.dup()],))).start()
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http_client:
            yield server, http_client
    finally:
        server.should_exit = True
        thread.join()

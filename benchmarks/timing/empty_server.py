"""The HTTP lower bound: Morrow's server stack with minimal handlers. The argument is the path of an event log file."""

import os
import socket
import sys
from pathlib import Path

import uvicorn
from fastapi import FastAPI, Request, Response
from prometheus_client import generate_latest

app = FastAPI(telemetry=dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False))


@app.post("/v1/events")
async def handle_events(request: Request) -> Response:
    """Append the body of `request` to the event log, and fsync the file."""
    with Path(sys.argv[1]).open("ab", buffering=0) as file:
        file.write(await request.body())
        os.fsync(file.fileno())
    return Response(b"{}")


@app.get("/metrics")
async def handle_metrics() -> Response:
    """Return the default Prometheus metrics."""
    return Response(generate_latest())


@app.api_route("/{path:path}", methods=["GET", "POST"], include_in_schema=False)
async def handle_request(request: Request) -> Response:
    """Read the body of `request`, and return an empty JSON object."""
    await request.body()
    return Response(b"{}")


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    print(f"Listening on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none")).run([listener])

"""Serves a function over openpi's protocol. It imports only NumPy, msgpack and websockets."""

import logging
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from websockets.exceptions import ConnectionClosed
from websockets.frames import CloseCode
from websockets.sync.server import Server, ServerConnection, serve

from perception.policies.remote.codec import decode_message, encode_message

InferFunction = Callable[[dict[str, Any]], dict[str, Any]]

_MAX_REQUEST_BYTES = 2**27  # three 4K images
_log = logging.getLogger(__name__)


def create_server(
    infer: InferFunction, metadata: dict[str, Any], host: str = "127.0.0.1", port: int = 8000
) -> Server:
    """A listening server; call its `serve_forever`. There is no authentication.

    Args:
        infer: Maps an observation to `{"actions": array}`. Calls never overlap.
        metadata: Sent first on each connection, such as `{"preset": "lerobot", "fps": 10}`.
        port: 0 selects a free one.
    """
    lock, metadata_message = threading.Lock(), encode_message(metadata)

    def compute_reply(request: bytes) -> bytes:
        with lock:
            start_time = time.monotonic()
            reply = infer(decode_message(request))
            timing = {"infer_ms": 1000 * (time.monotonic() - start_time)}
        return encode_message(reply | {"server_timing": timing})

    def handle_connection(connection: ServerConnection) -> None:
        with suppress(ConnectionClosed):
            connection.send(metadata_message)
            while True:
                request = connection.recv(decode=False)
                try:
                    reply = compute_reply(request)
                except Exception:
                    _log.exception("The policy raised an exception")
                    connection.send(traceback.format_exc())  # a text frame reports an error
                    connection.close(CloseCode.INTERNAL_ERROR)
                    return
                connection.send(reply)

    # Browsers send an Origin header, so `origins` keeps web pages from using a local server.
    return serve(
        handle_connection, host, port, compression=None, max_size=_MAX_REQUEST_BYTES, origins=[None]
    )


def serve_policy(
    infer: InferFunction, metadata: dict[str, Any], host: str = "127.0.0.1", port: int = 8000
) -> None:
    """Serves until Ctrl-C. The arguments are those of `create_server`."""
    with suppress(KeyboardInterrupt), create_server(infer, metadata, host, port) as server:
        print(f"Serving on ws://{host}:{server.socket.getsockname()[1]}", flush=True)
        server.serve_forever()

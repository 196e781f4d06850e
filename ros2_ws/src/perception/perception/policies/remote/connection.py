"""A websocket to a policy server, on which no call blocks past its timeout."""

import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from websockets.exceptions import ConnectionClosed, WebSocketException
from websockets.sync.client import connect
from websockets.uri import parse_uri

from perception.policies.remote.codec import decode_message, encode_message
from perception.policies.remote.config import REPLY_TIMEOUT, ServerError

_MAX_REPLY_BYTES = 2**24
_MAX_ERROR_LENGTH = 200  # characters of the server's own error text


class ServerConnection:
    """Raises ServerError for every fault, after which the connection must be closed."""

    def __init__(self, url: str) -> None:
        self._exit_stack = ExitStack()
        try:
            # Given a socket, `connect` follows no redirect, so only `url` receives the images.
            uri = parse_uri(url)
            sock = socket.create_connection((uri.host, uri.port), REPLY_TIMEOUT)
            self._exit_stack.enter_context(sock).settimeout(None)
            self._websocket = self._exit_stack.enter_context(
                connect(
                    url,
                    sock=sock,
                    compression=None,
                    proxy=None,  # an HTTP_PROXY in the environment must not receive the images
                    open_timeout=REPLY_TIMEOUT,
                    ping_interval=None,  # openpi's server answers no ping during inference
                    close_timeout=0.1,
                    max_size=_MAX_REPLY_BYTES,
                )
            )
        except (OSError, ValueError, WebSocketException) as error:
            self.close()
            raise ServerError(f"the policy server at {url} is unreachable: {error}") from error

    def read_metadata(self) -> dict[str, Any]:
        """Call once, before `infer`."""
        with self._limit_duration(REPLY_TIMEOUT):
            return self._receive_message()

    def infer(self, observation: dict[str, Any], timeout: float) -> dict[str, Any]:
        with self._limit_duration(timeout):
            self._check_no_unread_message()
            self._websocket.send(encode_message(observation))
            return self._receive_message()

    def abort(self) -> None:
        """Makes a blocked call raise. Safe in any thread."""
        with suppress(OSError):
            self._websocket.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._exit_stack.close()

    def _check_no_unread_message(self) -> None:
        """Replies have no ID, so after an extra one each request would get an earlier one's."""
        with suppress(TimeoutError):
            self._receive_message(timeout=0)
            raise ServerError("the policy server sent a message without a request")

    def _receive_message(self, timeout: float | None = None) -> dict[str, Any]:
        data = self._websocket.recv(timeout)
        if isinstance(data, str):  # a traceback, which ends with the exception
            last_line = data.strip().rpartition("\n")[2][:_MAX_ERROR_LENGTH]
            raise ServerError(f"the policy server reported an error: {last_line!r}")
        try:
            return decode_message(data)
        except ValueError as error:
            raise ServerError(f"the policy server sent {error!s:.{_MAX_ERROR_LENGTH}}") from error

    @contextmanager
    def _limit_duration(self, timeout: float) -> Iterator[None]:
        """`send` has no timeout of its own, and blocks once a hung server's buffer is full."""
        has_expired = threading.Event()

        def expire() -> None:
            has_expired.set()
            self.abort()

        timer = threading.Timer(timeout, expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        except (ConnectionClosed, OSError) as error:
            if has_expired.is_set():
                raise ServerError(f"the policy server did not reply within {timeout:g} s") from None
            raise ServerError(f"the connection to the policy server closed: {error}") from error
        finally:
            timer.cancel()

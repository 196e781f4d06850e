"""Which policy server to use. Launch files import this, so it needs only the standard library."""

from dataclasses import dataclass
from urllib.parse import urlsplit

from perception.errors import PerceptionError

PRESET_NAMES = ("droid", "droid-joint-position", "lerobot")
REPLY_TIMEOUT = 2.0  # seconds
WARM_UP_TIMEOUT = 120.0  # seconds for a first reply, before which a JAX model compiles


class ServerError(PerceptionError):
    """The server is unreachable, late or wrong. The message is a clause, without a full stop."""


@dataclass(frozen=True)
class ServerConfig:
    url: str
    preset: str | None = None  # None is the one in the server's metadata, or else droid
    latency: float | None = None  # seconds of simulated time for each reply; None measures it


def parse_server_url(text: str) -> str:
    try:
        url = urlsplit(text)
        if "@" in url.netloc:
            raise PerceptionError("the URL must not hold credentials, since it is logged")
        if url.scheme in ("ws", "wss") and url.hostname and url.port != 0 and not url.fragment:
            return text
    except ValueError:  # an invalid port or IPv6 address
        pass
    raise PerceptionError(f"expected ws://HOST:PORT or wss://HOST:PORT, got {text!r}")


def parse_preset_name(text: object) -> str:
    if not isinstance(text, str) or text not in PRESET_NAMES:
        raise PerceptionError(f"expected one of {', '.join(PRESET_NAMES)}, got {text!r:.80}")
    return text

"""The policy server's arguments, for the commands that score one offline."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress

from perception.cli.arguments import add_option_arguments
from perception.errors import PerceptionError
from perception.policies.remote.config import REPLY_TIMEOUT, ServerConfig


def add_server_arguments(parser: ArgumentParser) -> None:
    add_option_arguments(parser, "policy_server", "policy_preset")
    help_text = "simulated time that each reply takes (default: the measured time)"
    parser.add_argument("--policy-latency", type=_parse_latency, metavar="SECONDS", help=help_text)


def make_server_config(arguments: Namespace) -> ServerConfig | None:
    if not arguments.policy_server:
        if arguments.policy_preset or arguments.policy_latency is not None:
            raise PerceptionError("--policy-preset and --policy-latency need --policy-server.")
        return None
    if arguments.model or arguments.ray:
        raise PerceptionError(
            "--policy-server replaces --model, and takes one request at a time, without --ray."
        )
    return ServerConfig(arguments.policy_server, arguments.policy_preset, arguments.policy_latency)


def _parse_latency(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= REPLY_TIMEOUT:
            return float(text)
    raise ArgumentTypeError(f"expected 0 to {REPLY_TIMEOUT:g} seconds, got {text!r}")

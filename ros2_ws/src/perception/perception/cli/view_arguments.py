"""The live view's argument."""

from argparse import ArgumentParser, ArgumentTypeError

from perception.errors import PerceptionError
from perception.nodes.options import OPTIONS, RERUN_WINDOW


def add_rerun_argument(parser: ArgumentParser) -> None:
    """Unlike the other options, this one may be given without a value."""
    parser.add_argument(
        "--rerun",
        nargs="?",
        const=RERUN_WINDOW,
        type=_parse_target,
        metavar=OPTIONS["rerun"].metavar,
        help="show the live view in a Rerun window, or record it to this file",
    )


def _parse_target(text: str) -> str:
    try:
        return str(OPTIONS["rerun"].parse(text))
    except PerceptionError as error:
        raise ArgumentTypeError(str(error)) from error

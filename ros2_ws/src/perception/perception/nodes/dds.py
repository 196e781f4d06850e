"""The middleware settings that implement a rig's `network`.

Launch files import this module in the system's Python, so it needs only the standard library.
"""

import os
from typing import TYPE_CHECKING

from perception.errors import PerceptionError
from perception.utils.files import get_resource_path

if TYPE_CHECKING:
    from perception.config.rig import Rig

PROFILE_VARIABLE = "FASTRTPS_DEFAULT_PROFILES_FILE"
FAST_DDS_RMWS = ("rmw_fastrtps_cpp", "rmw_fastrtps_dynamic_cpp")

# Any other value of these overrides the transports or the discovery peers of host.xml.
_HOST_VARIABLES = {
    "ROS_AUTOMATIC_DISCOVERY_RANGE": "SYSTEM_DEFAULT",
    "ROS_LOCALHOST_ONLY": "",  # "1" adds a UDP transport that listens on every interface
    "ROS_STATIC_PEERS": "",
    "ROS_DISCOVERY_SERVER": "",
    "FASTDDS_ENVIRONMENT_FILE": "",
    "SKIP_DEFAULT_XML_FILE": "1",  # DEFAULT_FASTRTPS_PROFILES.xml in the working directory
}


def get_configured_rmw() -> str:
    return os.environ.get("RMW_IMPLEMENTATION") or FAST_DDS_RMWS[0]


def check_rmw(network: str, rmw: str) -> None:
    """Rejects `network: host` under an RMW that the Fast DDS profile does not configure."""
    if network == "host" and rmw not in FAST_DDS_RMWS:
        raise PerceptionError(
            f"`network: host` is unsupported under {rmw}: only Fast DDS is confined to this "
            f"machine. Set RMW_IMPLEMENTATION={FAST_DDS_RMWS[0]} for the stack and every driver. "
            "Or, on a real rig, set `network: lan`, which accepts commands from the network."
        )


def get_network_environment(network: str) -> dict[str, str]:
    """The variables for a ROS 2 process. With `lan`, the user's own profile takes precedence."""
    if network not in ("host", "lan"):
        raise PerceptionError(f"`network` must be host or lan, not {network!r}.")
    check_rmw(network, get_configured_rmw())
    profile = str(get_resource_path(f"launch/dds/{network}.xml"))
    if network == "lan":
        return {PROFILE_VARIABLE: os.environ.get(PROFILE_VARIABLE) or profile}
    return {PROFILE_VARIABLE: profile, **_HOST_VARIABLES}


def get_dds_environment(rig: "Rig") -> dict[str, str]:
    return get_network_environment(rig.network)

"""The waypoint policy's stored model."""

from perception.policies.checkpoint import Model
from perception.policies.waypoint.config import WaypointConfig
from perception.policies.waypoint.network import PolicyNetwork


class WaypointModel(Model[WaypointConfig, PolicyNetwork]):
    config_class, network_class = WaypointConfig, PolicyNetwork

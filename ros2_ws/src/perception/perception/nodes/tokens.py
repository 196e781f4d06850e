"""The `tokens` node: features and depth to 3D tokens."""

from typing import Any

import torch

from perception.nodes import topics
from perception.nodes.stage import StageNode
from perception.ros_io.messages import make_header, serialize_message
from perception.ros_io.point_clouds import POINT_CLOUD, build_point_cloud
from perception.vision.tokens import EncodedObservation, Tokens
from perception.vision.unprojection import DepthUnprojector


class TokensNode(StageNode):
    input_type = EncodedObservation

    def load(self) -> None:
        self._unprojector = DepthUnprojector(
            self.config.encoder, self.camera_count, self.runtime.device
        )
        self._publisher = self.create_topic_publisher(topics.TOKENS, POINT_CLOUD, 2)
        self._latest_tokens: Tokens | None = None

    def step(self, encoded: EncodedObservation) -> Tokens:
        self._latest_tokens = self._unprojector(encoded)
        return self._latest_tokens

    def run(self, item: Any) -> None:
        super().run(item)
        # Last, so that no action waits for the point cloud's serialisation.
        if self.is_active and self._latest_tokens and self._publisher.get_subscription_count():
            self._publisher.publish(
                serialize_message(build_token_cloud(self._latest_tokens, self.rig.base_frame))
            )


def build_token_cloud(tokens: Tokens, base_frame: str) -> Any:
    camera_count, patch_count = tokens.features.shape[:2]
    x, y, z = tokens.centres().split(1, dim=1)
    columns = {
        "x": x,
        "y": y,
        "z": z,
        "view": torch.arange(camera_count).repeat_interleave(patch_count)[:, None].to(x),
        "grid": tokens.grids().flatten(1),
        "features": tokens.features.flatten(0, 1),
    }
    field_sizes = {name: column.shape[1] for name, column in columns.items()}
    rows = torch.cat(list(columns.values()), dim=1).cpu().numpy()
    return build_point_cloud(make_header(tokens.stamp_ns, base_frame), field_sizes, rows)

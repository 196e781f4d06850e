import mujoco
import numpy as np
import torch

from perception.config.rig import load_rig
from perception.sim.rendering import INTRINSICS
from perception.sim.tasks import PlaceTask
from perception.types import CameraView
from perception.vision.config import EncoderConfig
from perception.vision.tokens import EncodedObservation
from perception.vision.unprojection import DepthUnprojector
from support.sensor_data import T0


def test_unprojected_points_match_mujoco_ray_casts():
    rig, config = load_rig(), EncoderConfig(width=224, height=168)
    world, pose = PlaceTask(rig, 1, T0).world, rig.cameras["front"].pose.pose
    depth = world.renderer.render_rgbd(world.data, "front")[1]
    images = torch.zeros((1, config.height, config.width, 3), dtype=torch.uint8)
    encoded = EncodedObservation(
        T0, None, (CameraView(depth, 1.0, INTRINSICS, pose),), images, None, None
    )
    points = (
        DepthUnprojector(config, 1, torch.device("cpu"))(encoded).centres().numpy().astype(float)
    )
    origin, geom_id = pose[:3, 3].copy(), np.zeros(1, np.int32)
    ranges = np.linalg.norm(points - origin, axis=1)
    rays = (points - origin) / ranges[:, None]
    expected = [
        mujoco.mj_ray(world.model, world.data, origin, ray, None, True, -1, geom_id) for ray in rays
    ]
    world.close()
    assert np.percentile(np.abs(ranges - expected), 95) < 0.0005

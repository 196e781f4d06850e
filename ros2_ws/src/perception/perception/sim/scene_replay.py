"""Renders a simulated episode again for people: a detailed arm and a wider view."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Self

import cv2
import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from perception.config.rig import Rig
from perception.geometry import Array, make_pose
from perception.intrinsics import Intrinsics
from perception.sim.instructions import Wording
from perception.sim.rendering import INTRINSICS, Renderer
from perception.sim.scene import use_detailed_arm
from perception.sim.tasks import get_task
from perception.sim.world import World
from perception.types import CameraView

_FOCAL_LENGTH, _TILT = 400.0, np.radians(8)  # pixels, and upwards from the camera's axis
_BACKGROUND_DEPTH, _BACKGROUND_COLOR = 5.0, (38, 42, 52)  # m, and RGB


@dataclass(frozen=True)
class SceneState:
    """With the task and the rig, this determines an image."""

    stamp_ns: int
    seed: int
    wording: Wording
    positions: Sequence[float]  # MuJoCo's `qpos`
    hidden_geoms: Sequence[str]

    @classmethod
    def from_world(cls, world: World, seed: int, wording: Wording) -> Self:
        model = world.model
        hidden = [model.geom(x).name for x in np.flatnonzero(model.geom_rgba[:, 3] == 0)]
        return cls(world.now_ns, seed, wording, world.data.qpos.tolist(), hidden)

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(**json.loads(text))

    def to_json(self) -> str:
        return json.dumps(asdict(self))


class SceneReplay:
    """One episode, from the position of the rig's first camera."""

    def __init__(self, task_name: str, rig: Rig, seed: int, wording: Wording) -> None:
        with use_detailed_arm():
            task = get_task(task_name)(rig, seed, 0, wording)
        self._world, self._camera = task.world, next(iter(rig.cameras))
        self._tilt = Rotation.from_euler("x", _TILT)
        size, centre = (INTRINSICS.width, INTRINSICS.height), (INTRINSICS.cx, INTRINSICS.cy)
        self._intrinsics = Intrinsics(*size, _FOCAL_LENGTH, _FOCAL_LENGTH, *centre)
        model, camera = self._world.model, self._world.model.camera(self._camera)
        rotation = Rotation.from_quat(camera.quat, scalar_first=True) * self._tilt
        camera.quat = rotation.as_quat(scalar_first=True)
        camera.fovy = 2 * np.degrees(np.arctan(INTRINSICS.height / 2 / _FOCAL_LENGTH))
        model.vis.headlight.ambient = model.vis.headlight.diffuse = 0.35
        model.geom("floor").rgba[3] = 0
        model.vis.quality.offsamples = 4
        self._world.renderer.close()
        self._world.renderer = Renderer(model, task.rng)

    def close(self) -> None:
        self._world.close()

    def render_state(self, state: SceneState) -> tuple[Array, CameraView]:
        world = self._world
        world.data.qpos[:] = state.positions
        for name in filter(None, state.hidden_geoms):
            world.hide_decal(name)
        mujoco.mj_kinematics(world.model, world.data)
        mujoco.mj_camlight(world.model, world.data)
        camera = world.data.camera(self._camera)
        pose = make_pose(camera.xpos)
        pose[:3, :3] = camera.xmat.reshape(3, 3) * (1, -1, -1)  # from OpenGL's axes
        image, depth = world.renderer.render_rgbd(world.data, self._camera)
        image[depth > _BACKGROUND_DEPTH] = _BACKGROUND_COLOR
        return image, CameraView(None, 1, self._intrinsics, pose)

    def warp_camera_image(self, image: Array) -> Array:
        """Maps an image of the real camera's view, at any resolution, to the rendered view."""
        size = INTRINSICS.width, INTRINSICS.height
        rotation = self._tilt.inv().as_matrix()
        homography = self._intrinsics.matrix @ rotation @ np.linalg.inv(INTRINSICS.matrix)
        return cv2.warpPerspective(cv2.resize(image, size), homography, size)

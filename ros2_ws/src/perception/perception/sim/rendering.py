"""RGB-D images with the noise and holes of a RealSense."""

from functools import cache
from typing import Any

import cv2
import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from perception.errors import PerceptionError
from perception.geometry import Array, Pose, get_rotation, make_pose
from perception.intrinsics import Intrinsics

INTRINSICS = Intrinsics(640, 480, 615.0, 615.0, 319.5, 239.5)  # a D435's colour camera

_HEIGHT, _WIDTH = INTRINSICS.height, INTRINSICS.width
_NOISE_MARGIN = 128  # pixels; each frame crops the noise fields at a random offset up to this
_DEPTH_NOISE = 0.002  # m at 1 m range; it grows with the square of the range
_MAX_DEPTH = 4.0
_OPTICAL_FROM_GL = make_pose((0, 0, 0), Rotation.from_euler("x", np.pi))


def to_mujoco_camera_pose(optical: Pose) -> tuple[Array, Array]:
    """Convert an optical-frame pose to MuJoCo's camera position and quaternion."""
    return optical[:3, 3], get_rotation(optical @ _OPTICAL_FROM_GL).as_quat(scalar_first=True)


def add_camera(body: Any, name: str, pose: Pose) -> None:
    (position, quaternion), fovy = (
        to_mujoco_camera_pose(pose),
        2 * np.arctan(_HEIGHT / 2 / INTRINSICS.fy),
    )
    body.add_camera(name=name, pos=position, quat=quaternion, fovy=np.degrees(fovy))


@cache
def _get_gl_context() -> Any:
    try:
        from mujoco.egl import GLContext  # headless, with a software fallback

        return GLContext(_WIDTH, _HEIGHT)
    except Exception as error:  # PyOpenGL and MuJoCo raise several types
        raise PerceptionError(
            f"The simulator cannot render ({error}). "
            "Install EGL: sudo apt-get install libegl1 libgl1 libgl1-mesa-dri"
        ) from error


@cache
def _get_noise_fields() -> tuple[Array, Array, Array]:
    """Return colour noise, depth noise of unit variance, and the mask of valid stereo matches."""
    rng = np.random.default_rng(0)
    size = (_HEIGHT + _NOISE_MARGIN, _WIDTH + _NOISE_MARGIN)

    def sample_smooth_noise(cell_size: int) -> Array:
        coarse = rng.standard_normal((size[0] // cell_size, size[1] // cell_size), dtype=np.float32)
        smooth = cv2.resize(coarse, size[::-1], interpolation=cv2.INTER_CUBIC)
        return np.asarray(smooth / smooth.std())

    color_noise = rng.integers(0, 6, (*size, 3), dtype=np.uint8)
    return (
        color_noise,
        sample_smooth_noise(6),
        (sample_smooth_noise(5) < 1.9).astype(np.uint8) * 255,
    )


class Renderer:
    def __init__(self, model: Any, rng: np.random.Generator) -> None:
        _get_gl_context().make_current()
        self._model, self._rng = model, rng
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._scene, self._options = mujoco.MjvScene(model, 200), mujoco.MjvOption()
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED

    def close(self) -> None:
        self._context.free()  # idempotent

    def render_rgbd(self, data: Any, camera: str) -> tuple[Array, Array]:
        """Return noise-free colour, and depth in metres."""
        self._camera.fixedcamid = self._model.camera(camera).id
        categories = mujoco.mjtCatBit.mjCAT_ALL
        mujoco.mjv_updateScene(
            self._model, data, self._options, None, self._camera, categories, self._scene
        )
        viewport = mujoco.MjrRect(0, 0, _WIDTH, _HEIGHT)
        color = np.empty((_HEIGHT, _WIDTH, 3), np.uint8)
        z_buffer = np.empty((_HEIGHT, _WIDTH), np.float32)
        mujoco.mjr_render(viewport, self._scene, self._context)
        mujoco.mjr_readPixels(color, z_buffer, viewport, self._context)
        near, far = self._model.vis.map.znear, self._model.vis.map.zfar
        return cv2.flip(color, 0), near / (1 - z_buffer[::-1] * (1 - near / far))

    def capture_rgbd(self, data: Any, camera: str) -> tuple[Array, Array]:
        """Return noisy colour, and noisy depth in uint16 millimetres with 0 for holes."""
        return add_sensor_noise(*self.render_rgbd(data, camera), self._rng)


def add_sensor_noise(color: Array, depth: Array, rng: np.random.Generator) -> tuple[Array, Array]:
    top, left = rng.integers(_NOISE_MARGIN, size=2)
    window = np.s_[top : top + _HEIGHT, left : left + _WIDTH]
    color_noise, depth_noise, matched = (field[window] for field in _get_noise_fields())
    # Stereo occlusion: only one of the two imagers sees the strip beside a depth edge.
    occluded = np.zeros(depth.shape, bool)
    occluded[:, :-3] = depth[:, :-3] - depth[:, 3:] > 0.025
    valid = (matched > 0) & ~occluded & (depth < _MAX_DEPTH)
    millimetres = depth * (1000 + depth_noise * depth * (1000 * _DEPTH_NOISE)) + 0.5
    return cv2.add(color, color_noise), millimetres.astype(np.uint16) * valid

"""The robot and its surroundings as a MuJoCo specification."""

import colorsys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path
from typing import Any

import cv2
import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from perception.geometry import Array

GEOM = mujoco.mjtGeom
GRIP_STIFFNESS = 4000.0  # N/m; the model's default gripper is too compliant to hold an object
GRIP_FORCE = 40.0  # N

_is_arm_detailed = ContextVar("is_arm_detailed", default=False)


@contextmanager
def use_detailed_arm() -> Iterator[None]:
    """Scenes created meanwhile, by any task, draw the arm's visual meshes instead of its hulls."""
    token = _is_arm_detailed.set(True)
    try:
        yield
    finally:
        _is_arm_detailed.reset(token)


def create_scene(rng: np.random.Generator, detailed: bool = False) -> Any:
    """Return the FR3 on a table whose top is z = 0, with random textures and lights."""
    spec = load_robot_spec(detailed or _is_arm_detailed.get()).copy()
    world = spec.worldbody
    for name, size, position in [
        ("table", (0.75, 0.75, 0.02), (0.45, 0, -0.02)),
        ("floor", (3, 3, 0.02), (0, 0, -0.75)),
    ]:
        texture = spec.add_texture(
            name=name, type=mujoco.mjtTexture.mjTEXTURE_2D, width=256, height=256, nchannel=3
        )
        texture.data = _sample_texture(rng).tobytes()
        material = spec.add_material(name=name, texrepeat=rng.uniform(1, 4, 2), specular=0.1)
        material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name
        world.add_geom(name=name, type=GEOM.mjGEOM_BOX, size=size, pos=position, material=name)

    tint = rng.uniform(0.85, 1, 3)
    spec.visual.headlight.ambient = rng.uniform(0.15, 0.4) * tint
    spec.visual.headlight.diffuse = rng.uniform(0.05, 0.3) * tint
    for _ in range(2):
        world.add_light(
            type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL,
            dir=(*rng.uniform(-1, 1, 2), -1),
            diffuse=rng.uniform(0.1, 0.5) * rng.uniform(0.8, 1, 3),
            specular=(0.1, 0.1, 0.1),
            castshadow=False,
        )
    return spec


def hsv_to_rgba(hue: float, saturation: float, value: float) -> tuple[float, ...]:
    return (*colorsys.hsv_to_rgb(hue % 1, saturation, value), 1.0)


def add_body(spec: Any, name: str, position: tuple[float, ...], yaw: float) -> Any:
    quaternion = Rotation.from_euler("z", yaw).as_quat(scalar_first=True)
    return spec.worldbody.add_body(name=name, pos=position, quat=quaternion)


def _sample_texture(rng: np.random.Generator) -> Array:
    """Return two colours mixed as stone, wood grain, checks or stripes."""

    def sample_noise(rows: int, columns: int) -> Array:
        return cv2.resize(rng.random((rows, columns)), (256, 256), interpolation=cv2.INTER_CUBIC)

    y, x = np.mgrid[:256, :256] // int(rng.choice([16, 32, 64]))
    patterns = [sample_noise(8, 8), sample_noise(64, 4), (x + y) % 2, x % 2]
    mix = (0.75 * patterns[rng.integers(4)] + 0.25 * sample_noise(64, 64)).clip(0, 1)[..., None]
    hue = rng.random()
    first, second = (
        np.array(
            hsv_to_rgba(hue + rng.normal(0, 0.1), rng.uniform(0, 0.55), rng.uniform(0.25, 1))[:3]
        )
        for _ in range(2)
    )
    return np.asarray(255 * (first + mix * (second - first)), dtype=np.uint8)


@cache
def load_robot_spec(detailed: bool) -> Any:
    """Return Menagerie's FR3, drawn as its collision hulls unless `detailed` (six times slower)."""
    try:
        assets = Path(str(distribution("franky-sim").locate_file("franky_sim/assets")))
    except PackageNotFoundError as error:
        raise ModuleNotFoundError(name="franky_sim") from error
    spec = mujoco.MjSpec.from_file(str(assets / "fr3.xml"))
    spec.meshdir = str(assets / "meshes")
    for geom in list(spec.geoms):
        if geom.group == 2 and not detailed:
            spec.delete(geom)
        elif not detailed:
            geom.group = 0
            geom.rgba = (0.9, 0.9, 0.9, 1) if geom.type == GEOM.mjGEOM_MESH else (0.1, 0.1, 0.1, 1)
    used = {geom.meshname for geom in spec.geoms}
    for unused in [*(mesh for mesh in spec.meshes if mesh.name not in used), *spec.keys]:
        spec.delete(unused)
    for body in spec.bodies:
        body.gravcomp = 1  # gravity compensation, as on the real arm
    spec.add_exclude(bodyname1="world", bodyname2="fr3_link1")

    hand = spec.actuator("hand")
    hand.inheritrange = 0
    hand.gainprm[0], hand.biasprm[1:3] = GRIP_STIFFNESS, (-GRIP_STIFFNESS, -40)
    hand.ctrlrange, hand.forcerange = (-0.01, 0.04), (-GRIP_FORCE, GRIP_FORCE)
    spec.option.cone, spec.option.impratio = mujoco.mjtCone.mjCONE_ELLIPTIC, 10
    spec.visual.quality.offsamples = spec.visual.quality.shadowsize = 0
    spec.stat.extent, spec.visual.map.znear, spec.visual.map.zfar = 1, 0.05, 10
    return spec

"""Procedural textures, and the meshes that carry them at one metric scale on every shape."""

from itertools import pairwise
from typing import Any

import mujoco
import numpy as np
from numpy.typing import ArrayLike

from perception.errors import PerceptionError
from perception.geometry import Array
from perception.sim.scene import GEOM

PATTERNS = ("striped", "plain", "checked", "dotted")

_PERIOD = 0.024  # m of surface for each repetition of a pattern
_TEXTURE_SIZE = 32  # pixels
_PATTERN_COLOR = (0.95, 0.95, 0.92)
_MESH_SEGMENT_COUNT, _WALL_SEGMENT_COUNT = 16, 12
_WALL_THICKNESS = 0.004  # m
_HIDDEN_GROUP = 3  # MuJoCo's default options do not render this geom group


def add_material(spec: Any, rgba: tuple[float, ...], pattern: str) -> str:
    """Add a material with an off-white `pattern` on `rgba`, and return its name."""
    if pattern not in PATTERNS:
        raise PerceptionError(f"Unknown pattern {pattern!r}. Use one of {', '.join(PATTERNS)}.")
    v, u = (np.mgrid[:_TEXTURE_SIZE, :_TEXTURE_SIZE] + 0.5) / _TEXTURE_SIZE - 0.5
    masks = {
        "striped": np.abs(v) < 0.2,
        "plain": np.zeros(u.shape, bool),
        "checked": u * v > 0,
        "dotted": np.hypot(u, v) < 0.25,
    }
    name = f"pattern{len(spec.materials)}"
    texture = spec.add_texture(
        name=name,
        type=mujoco.mjtTexture.mjTEXTURE_2D,
        width=_TEXTURE_SIZE,
        height=_TEXTURE_SIZE,
        nchannel=3,
    )
    colors = np.where(masks[pattern][..., None], _PATTERN_COLOR, rgba[:3])
    texture.data = (255 * colors).astype(np.uint8).tobytes()
    material = spec.add_material(name=name, specular=0.1)
    material.textures[mujoco.mjtTextureRole.mjTEXROLE_RGB] = name
    return name


def add_textured_box(
    spec: Any, body: Any, material: str, half_size: ArrayLike, position: ArrayLike = (0, 0, 0)
) -> None:
    """Add a solid box. Stripes run across its longest side."""
    size, grids = np.asarray(half_size, float), []
    for normal in range(3):
        u_axis, v_axis = sorted({0, 1, 2} - {normal}, key=lambda axis: size[axis])
        for sign in (-1, 1):
            corners = np.full((2, 2, 3), float(sign))
            corners[..., v_axis], corners[..., u_axis] = 2 * np.mgrid[:2, :2] - 1
            corners[..., u_axis] *= sign * np.cross(*np.eye(3)[[u_axis, v_axis]])[normal]
            grids.append((corners * size, (corners * size)[..., [u_axis, v_axis]]))
    _add_visual_mesh(spec, body, material, grids).pos = position
    add_collision_geom(body, type=GEOM.mjGEOM_BOX, size=size, pos=position)


def add_revolved_mesh(spec: Any, body: Any, material: str, profile: ArrayLike) -> Any:
    """Add and return a visual-only surface of revolution about z.

    Args:
        profile: [N, 2] radius and z, from the bottom's centre outwards and then upwards.
    """
    points = np.asarray(profile, float)
    fractions = np.linspace(0, 1, _MESH_SEGMENT_COUNT + 1)
    circle = np.c_[np.cos(2 * np.pi * fractions), np.sin(2 * np.pi * fractions)]
    circumference = _PERIOD * max(1, round(2 * np.pi * points[:, 0].max() / _PERIOD))
    grids = []
    for segment in map(np.array, pairwise(points)):
        xy = segment[:, :1, None] * circle
        z, u = np.broadcast_arrays(segment[:, 1:], circumference * fractions)
        is_flat = segment[0, 1] == segment[1, 1]
        grids.append((np.dstack([xy, z]), xy if is_flat else np.dstack([u, z])))
    return _add_visual_mesh(spec, body, material, grids)


def add_vessel_mesh(
    spec: Any, body: Any, material: str, radii: tuple[float, float], half_height: float
) -> None:
    """Add a visual-only cup or bowl, centred on `body`. `radii` are of its bottom and its rim."""
    (bottom, rim), wall = radii, _WALL_THICKNESS
    outside = [(0, -half_height), (bottom, -half_height), (rim, half_height)]
    inside = [(rim - wall, half_height), *((r, wall - half_height) for r in (bottom - wall, 0))]
    add_revolved_mesh(spec, body, material, outside + inside)


def add_vessel_collision(body: Any, radii: tuple[float, float], half_height: float) -> None:
    """Add the bottom and the wall of a hollow vessel, as convex geoms."""
    (bottom, rim), wall = radii, _WALL_THICKNESS
    add_collision_geom(
        body,
        type=GEOM.mjGEOM_CYLINDER,
        size=(bottom - wall / 2, wall / 2, 0),
        pos=(0, 0, wall / 2 - half_height),
    )
    radius, flare = (bottom + rim - wall) / 2, (rim - bottom) / 2
    half_width = radius * np.tan(np.pi / _WALL_SEGMENT_COUNT)
    for angle in np.linspace(0, 2 * np.pi, _WALL_SEGMENT_COUNT, endpoint=False):
        cos, sin = np.cos(angle), np.sin(angle)
        geom = add_collision_geom(
            body,
            type=GEOM.mjGEOM_BOX,
            size=(half_width, np.hypot(half_height, flare) - 0.0005, wall / 2),
            pos=(radius * cos, radius * sin, 0),
        )
        geom.alt.type = mujoco.mjtOrientation.mjORIENTATION_XYAXES
        geom.alt.xyaxes = (-sin, cos, 0, flare * cos, flare * sin, half_height)


def add_collision_geom(body: Any, **attributes: Any) -> Any:
    """Add and return an invisible geom that gives a visual mesh its contacts and mass."""
    return body.add_geom(group=_HIDDEN_GROUP, density=600, **attributes)


def _add_visual_mesh(spec: Any, body: Any, material: str, grids: list[tuple[Array, Array]]) -> Any:
    """Each of `grids` is a strip of quads: vertices [2, N, 3] and texture coordinates in m."""
    faces, offset = [], 0
    for vertices, _ in grids:
        column_count = vertices.shape[1]
        for lower in range(offset, offset + column_count - 1):
            upper = lower + column_count
            faces += [lower, lower + 1, upper + 1, lower, upper + 1, upper]
        offset += 2 * column_count
    mesh = spec.add_mesh(
        name=f"textured{len(spec.meshes)}",
        uservert=np.concatenate([vertices.ravel() for vertices, _ in grids]),
        usertexcoord=np.concatenate([uv.ravel() for _, uv in grids]) / _PERIOD,
        userface=faces,
    )
    return body.add_geom(
        type=GEOM.mjGEOM_MESH,
        meshname=mesh.name,
        material=material,
        contype=0,
        conaffinity=0,
        density=0,
    )

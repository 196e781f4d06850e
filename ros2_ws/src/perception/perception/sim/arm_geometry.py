"""`python -m perception.sim.arm_geometry` samples the arm's shape from its meshes."""

from typing import Any

import mujoco
import numpy as np
from safetensors.numpy import save
from scipy.cluster.vq import kmeans2

from perception.geometry import Array
from perception.robots.franka import SHAPE_FILE
from perception.sim.scene import load_robot_spec
from perception.utils.files import get_resource_path

_BODIES = [*(f"fr3_link{number}" for number in range(8)), "hand"]
_SPHERE_COUNTS = [8, 5, 5, 6, 6, 9, 4, 4, 12]
_SPACING = 0.006  # m between surface points


def main() -> None:
    rng, arrays = np.random.default_rng(0), {}
    for name, detailed in (("hulls", False), ("detailed", True)):
        links = [_sample_surface(load_robot_spec(detailed), body, rng) for body in _BODIES]
        arrays[name] = _concatenate_with_link_index(links).astype(np.float16)
        if not detailed:  # the hulls enclose the detailed meshes
            arrays["spheres"] = _concatenate_with_link_index(
                list(map(_fit_spheres, links, _SPHERE_COUNTS))
            ).astype(np.float32)
    (path := get_resource_path(SHAPE_FILE)).parent.mkdir(exist_ok=True)
    path.write_bytes(save(arrays))


def _concatenate_with_link_index(links: list[Array]) -> Array:
    return np.concatenate([np.c_[rows, np.full(len(rows), i)] for i, rows in enumerate(links)])


def _sample_surface(spec: Any, name: str, rng: np.random.Generator) -> Array:
    """Return [P, 6] points and normals in a link's frame, by ray casting from all directions."""
    model = spec.copy().compile()
    data, body = mujoco.MjData(model), model.body(name).id
    mujoco.mj_kinematics(model, data)
    is_visible = (model.geom_bodyid == body) & (model.geom_group < 3)
    model.geom_group[:] = ~is_visible
    centre, count, hits = data.geom_xpos[is_visible].mean(0), 4000, []
    for direction in rng.normal(size=(60, 3)):
        origin = centre + 0.6 * direction / np.linalg.norm(direction)
        rays = centre + rng.uniform(-0.19, 0.19, (count, 3)) - origin
        geoms = np.empty(count, np.int32)
        lengths = np.empty(count)
        normals = np.empty((count, 3))
        groups = np.eye(6, dtype=np.uint8)[0]
        outputs = geoms, lengths, normals.reshape(-1)
        mujoco.mj_multiRay(
            model, data, origin, rays.ravel(), groups, True, -1, *outputs, count, 9.0
        )
        normals *= -np.sign((normals * rays).sum(1, keepdims=True))
        hits.append(np.c_[origin + rays * lengths[:, None] - data.xpos[body], normals][geoms >= 0])
    rows = (np.concatenate(hits).reshape(-1, 2, 3) @ data.xmat[body].reshape(3, 3)).reshape(-1, 6)
    return np.asarray(rows[np.unique(rows[:, :3] // _SPACING, axis=0, return_index=True)[1]])


def _fit_spheres(surface: Array, count: int) -> Array:
    """Return [count, 4] centres and radii of spheres that together enclose every point."""
    points = surface[:, :3]
    centres = kmeans2(points, count, minit="++", seed=0)[0]
    for step in range(2, 300):  # move each centre towards its furthest assigned point
        distances = np.linalg.norm(points[:, None] - centres, axis=2)
        assigned = np.where(distances.argmin(1)[:, None] == np.arange(count), distances, 0)
        centres += (points[assigned.argmax(0)] - centres) / (step + 8)
    return np.asarray(np.c_[centres, assigned.max(0) + _SPACING / 3])


if __name__ == "__main__":
    main()

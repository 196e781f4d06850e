"""The shape of a rigid part, as bounding spheres and surface samples in the part's frame."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple, Self

import numpy as np

from perception.geometry import Array

SAMPLE_SPACING = 0.006  # m between surface samples
_SPHERE_CELL_SIZE, _MAX_CELL_COUNT = 0.03, 6  # m; cells along each axis of a box


class PartShape(NamedTuple):
    spheres: Array  # [S, 4] centres and radii; together they enclose the part
    hulls: Array  # [P, 6] points and outward normals of the collision hulls
    detailed: Array  # [P, 6] likewise, of the visible surface

    @classmethod
    def from_boxes(cls, *boxes: Sequence[Sequence[float]]) -> Self:
        """Each box is a lower and an upper corner. Boxes may touch, but should not overlap."""
        corners = np.array(boxes, float)
        surface = np.concatenate([_sample_box_surface(box) for box in corners])
        # A face that touches another box is inside the part.
        outside = surface[:, :3] + 1e-6 * surface[:, 3:]
        is_hidden = ((outside > corners[:, :1]) & (outside < corners[:, 1:])).all(2).any(0)
        spheres = np.concatenate([cover_box_with_spheres(box) for box in corners])
        return cls(spheres, surface[~is_hidden], surface[~is_hidden])


def cover_box_with_spheres(box: Array) -> Array:
    """[S, 4] centres and radii of a grid of spheres that encloses a [2, 3] box."""
    size = box[1] - box[0]
    counts = np.ceil(size / _SPHERE_CELL_SIZE).clip(max=_MAX_CELL_COUNT).astype(int)
    centres = box[0] + (np.indices(counts.tolist()).reshape(3, -1).T + 0.5) * size / counts
    radius = np.linalg.norm(size / counts) / 2
    return np.asarray(np.c_[centres, np.full(len(centres), radius)])


def sample_box_faces(box: Array, counts: Sequence[int]) -> Array:
    """[P, 6] points and outward normals on a [2, 3] box, `counts` of them along each axis."""
    fractions = [(np.arange(count) + 0.5) / count for count in counts]
    faces = []
    for axis, side in product(range(3), (0, 1)):
        grid = np.array(list(product(*fractions[:axis], [side], *fractions[axis + 1 :])))
        normals = np.tile(np.eye(3)[axis] * (2 * side - 1), (len(grid), 1))
        faces.append(np.c_[box[0] + grid * (box[1] - box[0]), normals])
    return np.concatenate(faces)


def _sample_box_surface(box: Array) -> Array:
    return sample_box_faces(box, np.ceil((box[1] - box[0]) / SAMPLE_SPACING).astype(int).tolist())

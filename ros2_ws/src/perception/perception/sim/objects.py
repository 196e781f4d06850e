"""Objects on the table, placed with enough clearance for the hand."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from perception.errors import PerceptionError
from perception.geometry import Array
from perception.sim import textures
from perception.sim.scene import GEOM, add_body, create_scene, hsv_to_rgba

OBJECT_REGION = np.array([[0.35, -0.22], [0.65, 0.22]])  # xy bounds of the task objects' centres
TRAY_FLOOR, TRAY_WALL, _TRAY_HEIGHT = 0.004, 0.005, 0.025
HUES = {"red": 0.0, "yellow": 0.15, "green": 0.35, "blue": 0.62, "purple": 0.79}

CLUTTER_REGION = OBJECT_REGION + [[-0.1], [0.1]]

_MIN_GRASP_HEIGHT = 0.012  # the hand's minimum height above a surface, in m
_PALM_CLEARANCE = 0.03  # m of object height that fit between the TCP and the palm
_MAX_ATTEMPTS = 200
# For round objects. With MuJoCo's defaults they roll away, the fingers penetrate a pen, and a cup
# drifts off the pads whenever the wrist accelerates.
_ROUND_CONTACT = {
    "condim": 6,
    "friction": (1, 0.01, 0.001),  # sliding, torsional and rolling
    "solimp": (0.99, 0.999, 0.001, 0.5, 2),
    "solref": (-20_000, -480),  # stiffness, and nearly the most damping that a 2 ms step allows
    "priority": 1,
}


@dataclass(frozen=True)
class ObjectShape:
    geom: Any
    half_size: tuple[float, float, float]
    clearance: float  # radius in m; the open hand needs two objects' sum between their centres
    symmetry: int  # order of rotational symmetry about z; 0 is continuous

    @property
    def grasp_height(self) -> float:
        return max(self.half_size[2], 2 * self.half_size[2] - _PALM_CLEARANCE, _MIN_GRASP_HEIGHT)


SHAPES = {
    "cube": ObjectShape(GEOM.mjGEOM_BOX, (0.02, 0.02, 0.02), 0.05, 4),
    "cylinder": ObjectShape(GEOM.mjGEOM_CYLINDER, (0.018, 0.018, 0.035), 0.08, 0),
    "bar": ObjectShape(GEOM.mjGEOM_BOX, (0.04, 0.013, 0.013), 0.06, 2),
    "small cube": ObjectShape(GEOM.mjGEOM_BOX, (0.0075, 0.0075, 0.0075), 0.05, 4),
    "cup": ObjectShape(GEOM.mjGEOM_MESH, (0.026, 0.026, 0.035), 0.08, 0),
    "pen": ObjectShape(GEOM.mjGEOM_CAPSULE, (0.06, 0.0055, 0.0055), 0.07, 2),
    "peg": ObjectShape(GEOM.mjGEOM_BOX, (0.07, 0.01, 0.01), 0.08, 2),
}
NAMED_SHAPES = ("cube", "cylinder", "bar")


@dataclass(frozen=True)
class SceneObject:
    body: str
    color: str
    shape: str
    pattern: str = ""  # one of `textures.PATTERNS`, or empty for an untextured object

    @property
    def modifiers(self) -> str:
        """The adjectives with which an instruction names this object."""
        return f"{self.pattern} {self.color}".strip()


class LayoutError(Exception):
    """The layout has no free space left. The caller samples another."""


class SceneBuilder:
    """Builds a scene by placing objects on the table."""

    def __init__(self, rng: np.random.Generator) -> None:
        self.spec, self.rng = create_scene(rng), rng
        self.objects: list[SceneObject] = []
        self._occupied: list[tuple[Array, float]] = []

    def sample_free_position(self, clearance: float, region: Array = OBJECT_REGION) -> Array:
        for position in self.rng.uniform(region[0], region[1], (_MAX_ATTEMPTS, 2)):
            if all(
                np.linalg.norm(position - centre) > clearance + other
                for centre, other in self._occupied
            ):
                self.reserve_area(position, clearance)
                return np.asarray(position)
        raise LayoutError

    def reserve_area(self, position: Array, clearance: float) -> None:
        self._occupied.append((position, clearance))

    def sample_color(self, name: str) -> tuple[float, ...]:
        if name not in HUES:
            raise PerceptionError(f"Unknown color {name!r}. Use one of {', '.join(HUES)}.")
        return hsv_to_rgba(*self.rng.uniform((-0.02, 0.75, 0.6), (0.02, 1, 1)) + (HUES[name], 0, 0))

    def add_object(
        self,
        color_name: str,
        shape: str = "cube",
        region: Array = OBJECT_REGION,
        pattern: str = "",
        clearance: float | None = None,
    ) -> SceneObject:
        """Add a free body at a random position and yaw. `clearance` replaces the shape's own."""
        if shape not in SHAPES:
            raise PerceptionError(f"Unknown shape {shape!r}. Use one of {', '.join(SHAPES)}.")
        scene_object = SceneObject(f"object{len(self.objects)}", color_name, shape, pattern)
        position = self.sample_free_position(clearance or SHAPES[shape].clearance, region)
        self._add_free_body(
            scene_object.body, position, SHAPES[shape], self.sample_color(color_name), pattern
        )
        self.objects.append(scene_object)
        return scene_object

    def add_clutter(self, targets: list[SceneObject]) -> None:
        """Add three to six distractors, none with both the colour and shape of a `targets` entry.

        The first shares only its colour with a target, and the second only its shape.
        """
        rng = self.rng
        target_kinds = {
            (scene_object.color, scene_object.shape.split()[-1]) for scene_object in targets
        }
        other_kinds = [(c, s) for c in HUES for s in NAMED_SHAPES if (c, s) not in target_kinds]
        for index in range(rng.integers(3, 7)):
            if index >= 2 and rng.random() < 0.5:
                self._add_unnamed_object(f"clutter{index}")
                continue
            similar = [
                o
                for o in other_kinds
                if index < 2 and any(o[index] == t[index] for t in target_kinds)
            ]
            self.add_object(
                *(similar or other_kinds)[rng.integers(len(similar or other_kinds))],
                CLUTTER_REGION,
            )

    def add_tray(self, half_size: float, inset: float = 0) -> None:
        """`inset` is extra distance from the base, near which the elbow reaches its limit."""
        centre = self.sample_free_position(
            half_size * np.sqrt(2), OBJECT_REGION + [[inset, 0], [0, 0]]
        )
        tray = add_body(self.spec, "tray", (*centre, 0), self.rng.uniform(-np.pi, np.pi))
        blue = hsv_to_rgba(*self.rng.uniform((0.55, 0.6, 0.55), (0.68, 1, 1)))
        wall, height = TRAY_WALL / 2, _TRAY_HEIGHT / 2
        boxes = [((half_size, half_size, TRAY_FLOOR / 2), (0.0, 0.0, TRAY_FLOOR / 2))]
        for side in (wall - half_size, half_size - wall):
            boxes.append(((wall, half_size, height), (side, 0, height)))
            boxes.append(((half_size, wall, height), (0, side, height)))
        for size, position in boxes:
            tray.add_geom(type=GEOM.mjGEOM_BOX, size=size, pos=position, rgba=blue)

    def add_decal(
        self, name: str, position: Any, half_size: Any, yaw: float, rgba: tuple[float, ...]
    ) -> None:
        """Add a visual-only box, which `World.hide_decal` hides."""
        body = add_body(self.spec, name, position, yaw)
        body.add_geom(
            name=name, type=GEOM.mjGEOM_BOX, size=half_size, rgba=rgba, contype=0, conaffinity=0
        )

    def _add_unnamed_object(self, body: str) -> None:
        x, y, z = self.rng.uniform(0.012, (0.03, 0.03, 0.024))
        shape = ObjectShape(
            (GEOM.mjGEOM_BOX, GEOM.mjGEOM_CYLINDER)[self.rng.integers(2)], (x, y, z), 0, 0
        )
        rgba = hsv_to_rgba(*self.rng.uniform((0, 0, 0.1), (1, 0.3, 1)))
        self._add_free_body(body, self.sample_free_position(0.05, CLUTTER_REGION), shape, rgba)

    def _add_free_body(
        self,
        name: str,
        position: Array,
        shape: ObjectShape,
        rgba: tuple[float, ...],
        pattern: str = "",
    ) -> None:
        x, y, z = shape.half_size
        body = add_body(self.spec, name, (*position, z), self.rng.uniform(-np.pi, np.pi))
        body.add_freejoint(name=name)
        if pattern or shape.geom not in (GEOM.mjGEOM_BOX, GEOM.mjGEOM_CYLINDER):
            material = textures.add_material(self.spec, rgba, pattern or "plain")
            self._add_textured_geoms(body, shape, material)
        else:
            size = (x, y, z) if shape.geom == GEOM.mjGEOM_BOX else (x, z, 0)
            body.add_geom(type=shape.geom, size=size, rgba=rgba, density=600)

    def _add_textured_geoms(self, body: Any, shape: ObjectShape, material: str) -> None:
        x, y, z = shape.half_size
        if shape.geom == GEOM.mjGEOM_BOX:
            textures.add_textured_box(self.spec, body, material, shape.half_size)
        elif shape.geom == GEOM.mjGEOM_CYLINDER:
            textures.add_revolved_mesh(
                self.spec, body, material, [(0, -z), (x, -z), (x, z), (0, z)]
            )
            textures.add_collision_geom(body, type=shape.geom, size=(x, z, 0))
        elif shape.geom == GEOM.mjGEOM_CAPSULE:
            profile = [(0, -x), (y, -x), (y, x - 2 * y), (0, x)]
            mesh = textures.add_revolved_mesh(self.spec, body, material, profile)
            capsule = textures.add_collision_geom(
                body, type=shape.geom, size=(y, x - y, 0), **_ROUND_CONTACT
            )
            mesh.quat = capsule.quat = (1, 0, 1, 0)  # z to x
        else:
            textures.add_vessel_mesh(self.spec, body, material, (x, x), z)
            # Solid, because the fingers would penetrate a light body's thin wall.
            textures.add_collision_geom(
                body, type=GEOM.mjGEOM_CYLINDER, size=(x, z, 0), **_ROUND_CONTACT
            )
            # A dark rim shows which end is open, even from the side.
            rim = [(x, z - 0.007), (x + 0.0005, z - 0.006), (x + 0.0005, z), (x, z + 0.0005)]
            rim_material = textures.add_material(self.spec, hsv_to_rgba(0, 0, 0.1), "plain")
            textures.add_revolved_mesh(self.spec, body, rim_material, rim)

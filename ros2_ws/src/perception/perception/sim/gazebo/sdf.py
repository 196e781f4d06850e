"""A task's scene as a Gazebo world. It uses only what Harmonic and later releases share."""

from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import cv2
import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from perception.geometry import Array, Pose, get_rotation, make_pose
from perception.sim.rendering import INTRINSICS
from perception.sim.scene import GEOM

WORLD, ARM = "table", "fr3"
STEP_NS, FRAME_NS = 2_000_000, 100_000_000  # software rendering allows few frames
GRIP_FORCE = 20.0  # N, for each finger

_SYSTEMS = {"physics": "Physics", "sensors": "Sensors", "scene-broadcaster": "SceneBroadcaster"}
_GL_FROM_GAZEBO = make_pose((0, 0, 0), Rotation.from_matrix([[0, -1, 0], [0, 0, 1], [-1, 0, 0]]))


def write_world(model: Any, data: Any, cameras: list[str], directory: Path) -> Path:
    """Write the SDF file. Joint positions in Gazebo are relative to those in `data`."""
    root = Element("sdf", version="1.9")
    world = _add_element(root, "world", name=WORLD)
    _add_values(
        _add_element(world, "physics", name="fixed", type="ode"),
        max_step_size=STEP_NS / 1e9,
        real_time_factor=0,
    )
    for file, name in _SYSTEMS.items():
        _add_plugin(world, file, name)
    _add_values(
        _add_element(world, "scene"),
        ambient=(*1.5 * model.vis.headlight.ambient, 1),
        background=(0, 0, 0, 1),
    )
    for index in range(model.nlight):
        light = _add_element(world, "light", name=f"light{index}", type="directional")
        _add_values(
            light, diffuse=(*model.light_diffuse[index], 1), direction=model.light_dir[index]
        )

    builder = _SdfBuilder(model, data, cameras, directory)
    arm = _add_element(world, "model", name=ARM)
    base = model.body("fr3_link0").id
    for index in range(model.nbody):
        if model.body_rootid[index] == model.body_rootid[base]:
            if index >= base:
                builder.add_arm_link(arm, index, is_base=index == base)
        elif index == model.body_rootid[index]:
            builder.add_object(world, index)
    _add_values(_add_plugin(arm, "joint-state-publisher", "JointStatePublisher"), topic="/joints")
    indent(tree := ElementTree(root))
    tree.write(path := directory / "world.sdf", encoding="utf-8", xml_declaration=True)
    return path


class _SdfBuilder:
    def __init__(self, model: Any, data: Any, cameras: list[str], directory: Path) -> None:
        self._model, self._data, self._cameras, self._directory = model, data, cameras, directory

    def add_object(self, world: Element, index: int) -> None:
        body = self._model.body(index)
        element = _add_element(world, "model", name=body.name if index else "surroundings")
        _add_values(
            element,
            pose=_to_xyz_rpy(self._get_body_pose(index)),
            static=str(not body.jntnum[0]).lower(),
        )
        self._add_link(element, index, collides=True)

    def add_arm_link(self, arm: Element, index: int, is_base: bool) -> None:
        model, body = self._model, self._model.body(index)
        link = self._add_link(arm, index, collides="finger" in body.name)
        _add_values(link, pose=_to_xyz_rpy(self._get_body_pose(index)), gravity="false")
        mujoco_joint = model.joint(body.jntadr[0]) if body.jntnum[0] else None
        is_prismatic = (
            mujoco_joint is not None and mujoco_joint.type[0] == mujoco.mjtJoint.mjJNT_SLIDE
        )
        joint_type = "prismatic" if is_prismatic else "revolute" if mujoco_joint else "fixed"
        joint = _add_element(
            arm,
            "joint",
            name=mujoco_joint.name if mujoco_joint else f"{body.name}_mount",
            type=joint_type,
        )
        parent = "world" if is_base else model.body(body.parentid[0]).name
        _add_values(
            joint, parent=f"{parent}_link" if not is_base else parent, child=link.get("name")
        )
        if mujoco_joint:
            lower, upper = (
                mujoco_joint.range - self._data.qpos[mujoco_joint.qposadr[0]] + (-1e-3, 1e-3)
            )
            effort = GRIP_FORCE if is_prismatic else model.jnt_actfrcrange[mujoco_joint.id, 1]
            _add_values(axis := _add_element(joint, "axis"), xyz=mujoco_joint.axis)
            _add_values(_add_element(axis, "limit"), lower=lower, upper=upper, effort=effort)
            controller = _add_plugin(arm, "joint-controller", "JointController")
            _add_values(
                controller, joint_name=mujoco_joint.name, topic=f"/speed/{mujoco_joint.name}"
            )

    def _add_link(self, parent: Element, index: int, collides: bool) -> Element:
        model, body = self._model, self._model.body(index)
        link = _add_element(parent, "link", name=f"{body.name}_link")
        inertial, moments = _add_element(link, "inertial"), np.maximum(body.inertia, 1e-7)
        _add_values(
            inertial,
            pose=_to_xyz_rpy(_make_pose_from_quaternion(body.ipos, body.iquat)),
            mass=max(body.mass[0], 1e-3),
        )
        _add_values(
            _add_element(inertial, "inertia"),
            **dict(zip(("ixx", "iyy", "izz"), moments, strict=True)),
        )
        for geom in map(model.geom, np.flatnonzero(model.geom_bodyid == index)):
            self._add_material(self._add_shape(link, "visual", geom), geom)
            # Keep only each finger's large pad, because contacts are expensive in Gazebo.
            is_pad = "finger" not in body.name or geom.size.min() > 0.003
            if collides and geom.contype[0] and geom.type[0] != GEOM.mjGEOM_MESH and is_pad:
                self._add_shape(link, "collision", geom)
        for camera in map(model.camera, self._cameras):
            if camera.bodyid[0] == index:
                _add_camera(
                    link,
                    self._cameras.index(camera.name),
                    _make_pose_from_quaternion(camera.pos, camera.quat),
                )
        return link

    def _add_shape(self, link: Element, role: str, geom: Any) -> Element:
        element = _add_element(link, role, name=f"{role}{geom.id}")
        _add_values(element, pose=_to_xyz_rpy(_make_pose_from_quaternion(geom.pos, geom.quat)))
        geometry = _add_element(element, "geometry")
        if geom.type[0] == GEOM.mjGEOM_BOX:
            _add_values(_add_element(geometry, "box"), size=2 * geom.size)
        elif geom.type[0] == GEOM.mjGEOM_CYLINDER:
            _add_values(
                _add_element(geometry, "cylinder"), radius=geom.size[0], length=2 * geom.size[1]
            )
        else:
            _add_values(
                _add_element(geometry, "mesh"), uri=self._write_mesh(geom.dataid[0]).as_uri()
            )
        return element

    def _add_material(self, visual: Element, geom: Any) -> None:
        material, is_textured = _add_element(visual, "material"), geom.matid[0] >= 0
        # Gazebo expects linear colours, and MuJoCo's are gamma-encoded.
        rgba = (1, 1, 1, 1) if is_textured else (*geom.rgba[:3] ** 2.2, 1)
        _add_values(material, ambient=rgba, diffuse=rgba)
        if is_textured:
            texture = self._model.mat_texid[geom.matid[0], mujoco.mjtTextureRole.mjTEXROLE_RGB]
            tiles = np.tile(self._model.texture(texture).data[..., ::-1], (2, 2, 1))
            (path := self._directory / f"texture{texture}.png").write_bytes(
                cv2.imencode(".png", tiles)[1].data
            )
            _add_values(
                _add_element(_add_element(material, "pbr"), "metal"),
                albedo_map=path,
                metalness=0,
                roughness=0.9,
            )

    def _write_mesh(self, index: int) -> Path:
        model, mesh = self._model, self._model.mesh(index)
        faces = model.mesh_face[mesh.faceadr[0] : mesh.faceadr[0] + mesh.facenum[0]]
        corners = model.mesh_vert[mesh.vertadr[0] + faces]
        records = np.zeros(
            len(faces), [("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("", "<u2")]
        )
        normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
        records["normal"] = normals / (np.linalg.norm(normals, axis=1, keepdims=True) + 1e-12)
        records["corners"], path = corners, self._directory / f"mesh{index}.stl"
        path.write_bytes(bytes(80) + np.uint32(len(faces)).tobytes() + records.tobytes())
        return path

    def _get_body_pose(self, index: int) -> Pose:
        return _make_pose_from_quaternion(self._data.xpos[index], self._data.xquat[index])


def _add_camera(link: Element, index: int, pose: Pose) -> None:
    sensor = _add_element(link, "sensor", name=f"camera{index}", type="rgbd_camera")
    _add_values(sensor, pose=_to_xyz_rpy(pose @ _GL_FROM_GAZEBO), topic=f"/camera{index}")
    _add_values(sensor, update_rate=1e9 / FRAME_NS, always_on="true")
    camera = _add_element(sensor, "camera")
    _add_values(camera, horizontal_fov=2 * np.arctan(INTRINSICS.width / 2 / INTRINSICS.fx))
    _add_values(
        _add_element(camera, "image"),
        width=INTRINSICS.width,
        height=INTRINSICS.height,
        anti_aliasing=0,
    )
    _add_values(_add_element(camera, "clip"), near=0.05, far=10)


def _add_plugin(parent: Element, file: str, name: str) -> Element:
    return _add_element(
        parent, "plugin", filename=f"gz-sim-{file}-system", name=f"gz::sim::systems::{name}"
    )


def _add_element(parent: Element, tag: str, **attributes: str) -> Element:
    return SubElement(parent, tag, attributes)


def _add_values(element: Element, /, **children: Any) -> None:
    for tag, value in children.items():
        SubElement(element, tag).text = " ".join(map(str, np.ravel(value)))


def _make_pose_from_quaternion(position: Array, quaternion: Array) -> Pose:
    return make_pose(position, Rotation.from_quat(quaternion, scalar_first=True))


def _to_xyz_rpy(pose: Pose) -> Array:
    return np.asarray(
        np.r_[pose[:3, 3], get_rotation(pose).as_euler("xyz", suppress_warnings=True)]
    )

"""Camera extrinsics and intrinsics, from a rig file or a calibration tool's output."""

import re
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, field_validator
from scipy.spatial.transform import Rotation

from perception.config.parsing import (
    MAX_USER_FILE_BYTES,
    ConfigSection,
    parse_yaml,
    read_file,
    validate_config,
)
from perception.errors import PerceptionError
from perception.geometry import Pose, get_rotation, make_pose

_NON_YAML_FORMATS = {
    rb"<opencv_storage>": "OpenCV XML",
    rb"^[^#\n]*static_transform_publisher": "ROS launch or MoveIt Calibration",
    rb"^\[image\]": "camera_calibration INI",
    rb"^Calibration results\s+=====": "Kalibr text report",
    rb"\A(\x93NUMPY|PK\x03\x04)": "NumPy",
}
_FORMAT_KEYS = {  # a top-level key that identifies each format
    "transform": "easy_handeye2",
    "transformation": "easy_handeye",
    "rotation_xyzw": "rig pose",
    "cam0": "Kalibr",
    "cam1": "Kalibr",
    "cam2": "Kalibr",
    "camera_matrix": "camera_calibration",
}
_OPENCV_KEYS = {  # in lower case, without underscores
    "image_width": "(image)?width",
    "image_height": "(image)?height",
    "camera_matrix": "cameramatrix|intrinsics?(matrix)?|k|mtx",
    "distortion_coefficients": "dist(ortion)?(coeffs?|coefficients)?|d",
    "distortion_model": "distortionmodel",
    "projection_matrix": "projectionmatrix",
}


class ExtrinsicsConfig(ConfigSection):
    """The pose of `child` in `parent`. TF supplies whatever else links the camera to the base."""

    translation: tuple[float, float, float]
    rotation_xyzw: tuple[float, float, float, float]
    parent: str | None = None  # None is the base frame
    child: str | None = None  # None is the colour image's optical frame

    @field_validator("translation")
    @classmethod
    def _check_translation(cls, translation: tuple[float, ...]) -> tuple[float, ...]:
        if (distance := np.linalg.norm(translation)) > 10:
            raise ValueError(f"this is {distance:.0f} m away; give it in metres, not millimetres")
        return translation

    @field_validator("rotation_xyzw")
    @classmethod
    def _check_quaternion(cls, quaternion: tuple[float, ...]) -> tuple[float, ...]:
        if abs((length := np.linalg.norm(quaternion)) - 1) > 0.02:
            raise ValueError(f"a quaternion has length 1, but this one has {length:.3g}")
        return quaternion

    @classmethod
    def from_pose(cls, pose: Pose) -> Self:
        return cls(translation=tuple(pose[:3, 3]), rotation_xyzw=get_rotation(pose).as_quat())

    @property
    def pose(self) -> Pose:
        return make_pose(self.translation, Rotation.from_quat(self.rotation_xyzw))


class _ExternalSchema(BaseModel):
    """The schema of another tool's file. Unknown keys are ignored."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class _Vector(_ExternalSchema):
    x: float
    y: float
    z: float


class _Quaternion(_Vector):
    w: float


class _Transform(_ExternalSchema):
    translation: _Vector
    rotation: _Quaternion


class _HandEyeFrames(_ExternalSchema):
    calibration_type: Literal["eye_in_hand", "eye_on_base"]
    robot_base_frame: str
    robot_effector_frame: str
    tracking_base_frame: str


class _HandEye(_ExternalSchema):
    parameters: _HandEyeFrames
    transform: _Transform


class _Ros1Frames(_ExternalSchema):
    eye_on_hand: bool
    robot_base_frame: str | None = None  # early versions save only the parent that applies
    robot_effector_frame: str | None = None
    tracking_base_frame: str


class _Ros1Transform(_Vector):
    qx: float
    qy: float
    qz: float
    qw: float


class _Ros1HandEye(_ExternalSchema):
    parameters: _Ros1Frames
    transformation: _Ros1Transform


class _Coefficients(_ExternalSchema):
    data: tuple[float, ...]


class _Matrix3x3(_ExternalSchema):
    data: tuple[float, ...] = Field(min_length=9, max_length=9)


class _Matrix3x4(_ExternalSchema):
    data: tuple[float, ...] = Field(min_length=12, max_length=12)


class IntrinsicsConfig(_ExternalSchema):
    """A `camera_calibration` result."""

    image_width: int
    image_height: int
    camera_matrix: _Matrix3x3
    distortion_model: str = "plumb_bob"
    distortion_coefficients: _Coefficients
    projection_matrix: _Matrix3x4 | None = None


class _KalibrCamera(_ExternalSchema):
    camera_model: Literal["pinhole"]
    intrinsics: tuple[float, float, float, float]
    distortion_model: Literal["radtan", "equidistant", "equi", "none"]
    distortion_coeffs: tuple[float, ...] = ()
    resolution: tuple[int, int]


def read_hand_eye(path: Path) -> dict[str, object]:
    """`ExtrinsicsConfig` fields, from an easy_handeye(2) file or one with the same keys."""
    file_format, content = _read_calibration(path)
    source = f"{path} ({file_format} format)"
    frames: _HandEyeFrames | _Ros1Frames
    if file_format == "easy_handeye2":
        result = validate_config(content, _HandEye, source)
        frames, transform = result.parameters, result.transform
        is_on_wrist = frames.calibration_type == "eye_in_hand"
        values = [
            *transform.translation.model_dump().values(),
            *transform.rotation.model_dump().values(),
        ]
    elif file_format == "easy_handeye":
        # Early versions have the parameters at the top level.
        ros1_result = validate_config({"parameters": content} | content, _Ros1HandEye, source)
        frames, is_on_wrist = ros1_result.parameters, ros1_result.parameters.eye_on_hand
        values = list(ros1_result.transformation.model_dump().values())
        if is_on_wrist and not frames.robot_effector_frame:
            raise PerceptionError(f"{source} has `eye_on_hand` but no `robot_effector_frame`.")
    elif file_format == "rig pose":
        return content
    else:
        raise PerceptionError(
            f"{source} is not read as a camera's pose in the arm's frames. Use an easy_handeye or "
            "easy_handeye2 file, or write `translation` and `rotation_xyzw`."
        )
    return {
        "translation": values[:3],
        "rotation_xyzw": values[3:],
        "parent": frames.robot_effector_frame if is_on_wrist else frames.robot_base_frame,
        "child": frames.tracking_base_frame,
    }


def read_intrinsics(path: Path, color_topic: str) -> IntrinsicsConfig:
    """From a camera_calibration, OpenCV or Kalibr file. `color_topic` selects Kalibr's camera."""
    file_format, content = _read_calibration(path)
    source = f"{path} ({file_format} format)"
    if file_format == "OpenCV FileStorage":
        return _convert_opencv(content, source)
    if file_format == "Kalibr":
        return _convert_kalibr(content, source, color_topic)
    if file_format == "camera_calibration":
        return validate_config(content, IntrinsicsConfig, source)
    raise PerceptionError(
        f"{source} is not read as intrinsics. Use a YAML file of camera_calibration, "
        "OpenCV's FileStorage or Kalibr."
    )


def _read_calibration(path: Path) -> tuple[str, dict[str, Any]]:
    """The name of the file's format, and its content if it is YAML or JSON."""
    data = read_file(path, MAX_USER_FILE_BYTES)
    for marker, file_format in _NON_YAML_FORMATS.items():
        if re.search(marker, data, re.MULTILINE):
            return file_format, {}
    # OpenCV's directive is not valid YAML.
    content = parse_yaml(data.replace(b"%YAML:1.0", b"#", 1), path)
    if any(isinstance(value, dict) and "dt" in value for value in content.values()):
        return "OpenCV FileStorage", content
    return next((name for key, name in _FORMAT_KEYS.items() if key in content), "unknown"), content


def _convert_opencv(content: dict[str, Any], source: str) -> IntrinsicsConfig:
    """FileStorage has no fixed keys. These are the names in OpenCV's samples and tutorials."""
    fields = {
        field: value
        for key, value in content.items()
        for field, pattern in _OPENCV_KEYS.items()
        if re.fullmatch(pattern, str(key).replace("_", "").lower())
    }
    if isinstance(size := content.get("image_size", content.get("imageSize")), list):
        fields |= dict(zip(("image_width", "image_height"), size, strict=False))
    if "fisheye_model" in content:
        fields["distortion_model"] = "equidistant" if content["fisheye_model"] else "plumb_bob"
    config = validate_config(fields, IntrinsicsConfig, source)
    coefficients = config.distortion_coefficients.data
    if len(coefficients) == 4 and any(coefficients) and "distortion_model" not in fields:
        raise PerceptionError(
            f"{source} has 4 distortion coefficients, which fit two models. Add "
            "`distortion_model: equidistant` for cv2.fisheye, or `distortion_model: plumb_bob`."
        )
    return config


def _convert_kalibr(content: dict[str, Any], source: str, color_topic: str) -> IntrinsicsConfig:
    cameras = {name: value for name, value in content.items() if isinstance(value, dict)}
    matches = [
        camera
        for camera in cameras.values()
        if len(cameras) == 1
        or f"/{str(camera.get('rostopic')).strip('/')}/" in f"/{color_topic.strip('/')}/"
    ]
    if len(matches) != 1:
        raise PerceptionError(
            f"{source} has the cameras {', '.join(map(str, cameras))}, and {len(matches)} of them "
            f"have the `rostopic` {color_topic}. Keep only this camera's entry."
        )
    camera = validate_config(matches[0], _KalibrCamera, source)
    fx, fy, cx, cy = camera.intrinsics
    return IntrinsicsConfig(
        image_width=camera.resolution[0],
        image_height=camera.resolution[1],
        camera_matrix=_Matrix3x3(data=(fx, 0, cx, 0, fy, cy, 0, 0, 1)),
        distortion_model="equidistant" if "equi" in camera.distortion_model else "plumb_bob",
        distortion_coefficients=_Coefficients(data=camera.distortion_coeffs),
    )

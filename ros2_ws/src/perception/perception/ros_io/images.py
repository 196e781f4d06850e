"""Image messages to arrays, raw or compressed by image_transport. Raw RGB and depth are views."""

import re
import struct
import zlib
from io import BytesIO
from typing import Any

import cv2
import numpy as np
import zstandard
from PIL import Image

from perception.errors import InputError
from perception.geometry import Array
from perception.ros_io.messages import IMAGE, build_message
from perception.ros_io.rvl import decode_rvl

MAX_PIXELS = 4096 * 2160

# Encoding: channels, and OpenCV's conversion to RGB. ROS and OpenCV name Bayer patterns from
# opposite corners.
_COLOR_ENCODINGS: dict[str, tuple[int, int | None]] = {
    "rgb8": (3, None),
    "bgr8": (3, cv2.COLOR_BGR2RGB),
    "rgba8": (4, cv2.COLOR_RGBA2RGB),
    "bgra8": (4, cv2.COLOR_BGRA2RGB),
    "mono8": (1, cv2.COLOR_GRAY2RGB),
    "yuv422": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuv422_yuy2": (2, cv2.COLOR_YUV2RGB_YUY2),
    "uyvy": (2, cv2.COLOR_YUV2RGB_UYVY),
    "yuyv": (2, cv2.COLOR_YUV2RGB_YUY2),
    "nv12": (1, cv2.COLOR_YUV2RGB_NV12),
    "nv21": (1, cv2.COLOR_YUV2RGB_NV21),
    "nv24": (1, cv2.COLOR_YUV2RGB_YUY2),
    "8UC1": (1, cv2.COLOR_GRAY2RGB),
    "8UC3": (3, cv2.COLOR_BGR2RGB),  # cv_bridge's name for an OpenCV image
    "8UC4": (4, cv2.COLOR_BGRA2RGB),
    "bayer_rggb8": (1, cv2.COLOR_BayerBG2RGB),
    "bayer_bggr8": (1, cv2.COLOR_BayerRG2RGB),
    "bayer_gbrg8": (1, cv2.COLOR_BayerGR2RGB),
    "bayer_grbg8": (1, cv2.COLOR_BayerGB2RGB),
}
_DEPTH_DTYPES = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4", "64FC1": "f8"}
_SIZE_LIMIT = "the limit of 4096×2160 pixels"
_MAX_IMAGE_BYTES = 8 * MAX_PIXELS
# The zstd transport's prefix: height, width, is_bigendian, step, and the encoding's length.
_ZSTD_LAYOUT = struct.Struct("<IIBII")
_PNG_GRAY_16 = re.compile(rb"\x89PNG.{20}\x10\0", re.DOTALL)


def get_encoding(message: Any) -> str:
    """That of the source image. For a compressed image it may be the codec's name instead."""
    if not hasattr(message, "format"):
        return str(message.encoding)
    if message.format == "zstd":
        return _read_zstd_layout(message.data)[-1]
    return str(message.format.split(";")[0])


def is_depth(message: Any) -> bool:
    if get_encoding(message) in _DEPTH_DTYPES:
        return True
    # cv_bridge gives only the codec as the format.
    is_unlabelled = hasattr(message, "format") and ";" not in message.format
    return is_unlabelled and _PNG_GRAY_16.match(message.data.data) is not None


def decode_color(message: Any) -> Array:
    """[H, W, 3] uint8, RGB."""
    if is_depth(message):
        raise InputError("this is a depth image, but the rig gives it as colour")
    message, encoding = _unpack_zstd(message), get_encoding(message)
    if hasattr(message, "format") and not encoding.startswith("bayer"):
        return decompress_image(message.data, cv2.IMREAD_COLOR_RGB)
    channels, conversion = _get_color_layout(encoding)
    if hasattr(message, "format"):
        pixels = decompress_image(message.data, cv2.IMREAD_GRAYSCALE)
    elif encoding.startswith("nv"):
        pixels = _read_semiplanar(message)
    elif encoding.endswith("16"):
        pixels = (_view_pixels(message, _get_dtype(message, "u2"), channels) >> 8).astype(np.uint8)
    else:
        pixels = _view_pixels(message, np.dtype(np.uint8), channels)
    try:
        return pixels if conversion is None else cv2.cvtColor(pixels, conversion)
    except cv2.error as error:
        raise InputError(f"an image in {encoding} needs an even width and height") from error


def decode_depth(message: Any) -> Array:
    """[H, W] uint16 or float32, in the camera's units and with its invalid-depth values."""
    message = _unpack_zstd(message)
    if hasattr(message, "format"):
        return _decompress_depth(message)
    if message.encoding not in _DEPTH_DTYPES:
        raise InputError(
            f"depth must be one of {', '.join(_DEPTH_DTYPES)}, not {message.encoding!r}"
        )
    stored = _get_dtype(message, _DEPTH_DTYPES[message.encoding])
    native = np.uint16 if stored.kind == "u" else np.float32
    return _view_pixels(message, stored, 1)[..., 0].astype(native, copy=False)


def check_size(width: int, height: int) -> None:
    if not 0 < width * height <= MAX_PIXELS:
        raise InputError(
            f"an image of {width}×{height} is empty or past {_SIZE_LIMIT}; "
            "choose another resolution in the camera's driver"
        )


def _get_color_layout(encoding: str) -> tuple[int, int | None]:
    """A 16-bit encoding has the layout of its 8-bit counterpart."""
    if (layout := _COLOR_ENCODINGS.get(re.sub(r"16$", "8", encoding))) is None:
        raise InputError(f"colour must be one of {', '.join(_COLOR_ENCODINGS)}, not {encoding!r}")
    return layout


def _get_dtype(message: Any, code: str) -> np.dtype[Any]:
    return np.dtype(code).newbyteorder(">" if message.is_bigendian else "<")


def _read_semiplanar(message: Any) -> Array:
    """A luma plane and then a chroma plane, in the layout that OpenCV converts."""
    height, width = message.height, message.width
    check_size(width, height)
    is_subsampled = message.encoding != "nv24"
    row_count = height * 3 // 2 if is_subsampled else height * 3
    # Drivers give `step` as the luma plane's stride, or as the whole size over the height.
    stride = min(message.step, len(message.data) // row_count)
    if stride < width:
        raise InputError(
            f"{len(message.data)} bytes are too few for {width}×{height} {message.encoding}"
        )
    rows = np.asarray(message.data[: row_count * stride].reshape(row_count, stride))
    if is_subsampled:
        return rows[:, :width]
    # OpenCV has no video-range conversion from 4:4:4, so each pair of pixels shares its chroma.
    chroma = rows[height:].reshape(height, stride, 2)[:, :width:2].reshape(height, -1)
    return np.dstack([rows[:height, :width], chroma[:, :width]])


def _read_zstd_layout(data: Array) -> tuple[int, int, int, int, str]:
    if len(data) < _ZSTD_LAYOUT.size:
        raise InputError("the zstd image is truncated")
    height, width, is_bigendian, step, length = _ZSTD_LAYOUT.unpack_from(data.data)
    encoding = bytes(data[_ZSTD_LAYOUT.size :][: min(length, 32)]).decode("ascii", "replace")
    return height, width, is_bigendian, step, encoding


def _unpack_zstd(message: Any) -> Any:
    """The Image in a message of the zstd transport. Any other message is returned as it is."""
    if getattr(message, "format", None) != "zstd":
        return message
    height, width, is_bigendian, step, encoding = _read_zstd_layout(message.data)
    check_size(width, height)
    payload = bytes(message.data[_ZSTD_LAYOUT.size + len(encoding) :])
    max_bytes = min(3 * step * height + 1, _MAX_IMAGE_BYTES)  # nv24 has two more rows for each
    try:
        if payload.startswith(zstandard.FRAME_HEADER):
            data = zstandard.ZstdDecompressor().stream_reader(payload).read(max_bytes)
        else:  # Jazzy's plugin writes gzip
            data = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(payload, max_bytes)
    except (zlib.error, zstandard.ZstdError) as error:
        raise InputError("the zstd image is damaged") from error
    pixels = np.frombuffer(data, np.uint8)
    return build_message(IMAGE, message.header, height, width, encoding, is_bigendian, step, pixels)


def _view_pixels(message: Any, dtype: np.dtype[Any], channels: int) -> Array:
    height, width, step = message.height, message.width, message.step
    check_size(width, height)
    pixel_bytes = channels * dtype.itemsize
    if step < width * pixel_bytes or len(message.data) < step * height:
        raise InputError(
            f"{len(message.data)} bytes in rows of {step} are too few for "
            f"{width}×{height} {message.encoding}"
        )
    strides = (step, pixel_bytes, dtype.itemsize)
    return np.ndarray((height, width, channels), dtype, message.data, strides=strides)


def decompress_image(data: Array, flags: int) -> Array:
    try:
        # Pillow reads the size alone, so that a huge image is refused before it is unpacked.
        check_size(
            *Image.open(BytesIO(data.data), formats=("JPEG", "PNG", "TIFF", "WEBP", "BMP")).size
        )
        pixels = cv2.imdecode(data, flags | cv2.IMREAD_IGNORE_ORIENTATION)
    except Image.DecompressionBombError as error:
        raise InputError(f"the compressed image is past {_SIZE_LIMIT}") from error
    except (OSError, ValueError):
        pixels = None
    if pixels is None:
        raise InputError("the compressed image is damaged, or not JPEG, PNG, TIFF, WebP or BMP")
    return pixels


def _decompress_depth(message: Any) -> Array:
    data, flags = message.data, cv2.IMREAD_ANYDEPTH
    if "compressedDepth" not in message.format:
        depth = None if re.search("jpe?g", message.format) else decompress_image(data, flags)
        if depth is None or depth.dtype == np.uint8:
            raise InputError(
                f"depth sent as {message.format!r} has lost its values; "
                "use the topic that ends in /compressedDepth"
            )
        return depth
    if len(data) < 20:
        raise InputError("the compressed depth is truncated")
    if message.format.endswith("rvl"):
        width, height = struct.unpack_from("<II", data.data, 12)
        check_size(width, height)
        stored = decode_rvl(data[20:], width * height).reshape(height, width)
    else:
        stored = decompress_image(data[12:], flags)
    if not message.format.startswith("32FC1"):
        return stored
    # Float depth is stored as quantised inverse depth.
    scale, offset = struct.unpack_from("<ff", data.data, 4)
    metres = np.full(stored.shape, np.nan, np.float32)
    np.divide(scale, stored.astype(np.float32) - offset, out=metres, where=stored > 0)
    return metres

import gzip

import cv2
import numpy as np
import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from rosbags.highlevel import AnyReader

from perception.errors import InputError
from perception.ros_io.images import decode_color, decode_depth, is_depth
from support import sensor_data
from support.data import get_external_data_path
from support.sensor_data import COLOR, T0

DEPTH = np.random.default_rng(1).integers(300, 3000, (48, 64), dtype=np.uint16)
OPAQUE = np.full((48, 64, 1), 255, np.uint8)
COLOR_BY_ENCODING = {
    "rgb8": COLOR,
    "bgr8": COLOR[..., ::-1],
    "rgba8": np.dstack([COLOR, OPAQUE]),
    "bgra8": np.dstack([COLOR[..., ::-1], OPAQUE]),
}


def make_raw_image(pixels, encoding, **changes):
    return sensor_data.make_image("/t", T0, pixels, encoding, **changes).decode()


def make_compressed_image(data, format):
    return sensor_data.make_compressed_image("/t", T0, data, format).decode()


@pytest.mark.parametrize("encoding", COLOR_BY_ENCODING)
def test_decode_color_returns_rgb(encoding):
    np.testing.assert_array_equal(
        decode_color(make_raw_image(COLOR_BY_ENCODING[encoding], encoding)), COLOR
    )


@pytest.mark.parametrize("encoding", COLOR_BY_ENCODING)
def test_decode_color_matches_cv_bridge(encoding):
    bridge = pytest.importorskip("cv_bridge", reason="cv_bridge is not installed").CvBridge()
    message = bridge.cv2_to_imgmsg(np.ascontiguousarray(COLOR_BY_ENCODING[encoding]), encoding)
    np.testing.assert_array_equal(decode_color(message), bridge.imgmsg_to_cv2(message, "rgb8"))


@pytest.mark.parametrize("pattern", ["rggb", "bggr", "gbrg", "grbg"])
def test_decode_color_preserves_bayer_channel_order(pattern):
    tile = np.array([{"r": 200, "g": 100, "b": 10}[site] for site in pattern], np.uint8).reshape(
        2, 2
    )
    assert decode_color(make_raw_image(np.tile(tile, (8, 8)), f"bayer_{pattern}8"))[
        8, 8
    ].tolist() == [
        200,
        100,
        10,
    ]


def test_raw_images_are_views_of_the_message():
    for pixels, encoding, decode in ((COLOR, "rgb8", decode_color), (DEPTH, "16UC1", decode_depth)):
        message = sensor_data.make_image("/t", T0, pixels, encoding)
        assert np.shares_memory(decode(message.decode()), np.frombuffer(message.data, np.uint8))


def test_padded_rows_and_big_endian_depth_decode():
    padded = make_raw_image(np.pad(COLOR, ((0, 0), (0, 3), (0, 0))), "rgb8", width=64)
    np.testing.assert_array_equal(decode_color(padded), COLOR)
    np.testing.assert_array_equal(
        decode_depth(make_raw_image(DEPTH.byteswap(), "16UC1", is_bigendian=1)), DEPTH
    )


@pytest.mark.parametrize(
    ("message", "expected_message"),
    [
        (make_raw_image(DEPTH[:47], "16UC1", height=48), "too few for 64×48"),
        (make_raw_image(DEPTH, "16UC1", step=100), "too few"),
        (make_raw_image(COLOR, "rgb8"), "depth must be one of"),
        (make_raw_image(DEPTH, "16UC1", width=8000, height=6000), "past the limit"),
        (
            make_compressed_image(
                sensor_data.encode_image(".jpg", COLOR), "16UC1; jpeg compressed mono8"
            ),
            "/compressedDepth",
        ),
        (
            make_compressed_image(
                sensor_data.encode_image(".png", np.zeros((3000, 3000), "u2")), "16UC1; png"
            ),
            "past the limit",
        ),
        (make_compressed_image(bytes(40), "16UC1; compressedDepth png"), "damaged"),
        (
            make_compressed_image(
                bytes(12) + sensor_data.encode_rvl(DEPTH)[:-40], "16UC1; compressedDepth rvl"
            ),
            "truncated",
        ),
    ],
    ids=range(8),
)
def test_decode_depth_reports_invalid_input(message, expected_message):
    with pytest.raises(InputError, match=expected_message):
        decode_depth(message)


@pytest.mark.parametrize("source", ["rgb8", "bgr8"])
def test_decode_color_ignores_source_encoding_of_compressed_image(source):
    png = sensor_data.encode_image(".png", cv2.cvtColor(COLOR, cv2.COLOR_RGB2BGR))
    np.testing.assert_array_equal(
        decode_color(make_compressed_image(png, f"{source}; png compressed bgr8")), COLOR
    )


@pytest.mark.parametrize("codec", ["png", "rvl", ""])
@given(arrays(np.uint16, array_shapes(min_dims=2, max_dims=2, max_side=12), fill=st.just(0)))
def test_compressed_depth_is_exact(codec, pixels):
    decoded = decode_depth(sensor_data.make_compressed_depth("/t", T0, pixels, codec).decode())
    np.testing.assert_array_equal(decoded, pixels)


@pytest.mark.parametrize("codec", ["png", "rvl"])
def test_compressed_float_depth_is_inverse_depth(codec):
    metres = np.array([[0.5, np.nan, 1.25, 11]], np.float32)
    decoded = decode_depth(sensor_data.make_compressed_depth("/t", T0, metres, codec).decode())
    np.testing.assert_allclose(decoded, [[0.5, np.nan, 1.25, np.nan]], atol=2e-4)


@pytest.mark.parametrize("form", ["compressed", "compressedDepth"])
def test_compressed_spot_images_match_raw_images(form):
    def read_images(name):
        with AnyReader([get_external_data_path(f"spot_codecs/{name}.bag")]) as bag:
            found = [(c, bag.deserialize(data, c.msgtype)) for c, _, data in bag.messages()]
        return {c.topic.removesuffix(f"/{name}"): m for c, m in found if "Image" in c.msgtype}

    originals, payloads = read_images("raw"), read_images(form)
    assert payloads
    for topic, payload in payloads.items():
        if is_depth(originals[topic]):
            np.testing.assert_array_equal(decode_depth(payload), decode_depth(originals[topic]))
        else:
            assert (
                cv2.absdiff(decode_color(payload), decode_color(originals[topic])).mean() < 6
            )  # JPEG


@pytest.mark.parametrize("encoding", ["yuyv", "uyvy", "nv12", "nv21", "nv24"])
def test_yuv_encodings_decode_to_rgb(encoding):
    y, u, v = 123, 91, 175  # (200, 100, 50) in BT.601
    data = {
        "yuyv": [y, u, y, v] * 8,
        "uyvy": [u, y, v, y] * 8,
        "nv12": [y] * 16 + [u, v] * 4,
        "nv21": [y] * 16 + [v, u] * 4,
        "nv24": [y] * 16 + [u, v] * 16,
    }[encoding]
    step = 4 if encoding.startswith("nv") else 8
    message = make_raw_image(COLOR[:4, :4], encoding, step=step, data=np.array(data, np.uint8))
    np.testing.assert_allclose(decode_color(message), np.tile([200, 100, 50], (4, 4, 1)), atol=2)


def test_decoders_accept_high_bit_depth_and_generic_encodings():
    np.testing.assert_array_equal(
        decode_color(make_raw_image(COLOR.astype("u2") * 257, "rgb16")), COLOR
    )
    np.testing.assert_array_equal(decode_color(make_raw_image(COLOR[..., ::-1], "8UC3")), COLOR)
    np.testing.assert_array_equal(decode_depth(make_raw_image(DEPTH.astype("f8"), "64FC1")), DEPTH)
    assert is_depth(make_compressed_image(sensor_data.encode_image(".png", DEPTH), "png"))


@pytest.mark.parametrize("compress", [gzip.compress, zstandard.compress])
def test_zstd_transport_decodes_both_codecs(compress):
    message = sensor_data.encode_zstd_transport(
        sensor_data.make_image("/t", T0, DEPTH, "16UC1"), compress
    ).decode()
    np.testing.assert_array_equal(decode_depth(message), DEPTH)
    with pytest.raises(InputError, match=r"too few|damaged"):
        decode_depth(make_compressed_image(message.data[:100].tobytes(), "zstd"))

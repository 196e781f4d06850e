import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import Image

from perception.evaluation.masks import IouAccumulator, LabelMap


@pytest.mark.parametrize("mode", ["L", "P", "I;16", "RGB", "RGBA", "LA"])
def test_label_map_round_trips_each_image_mode(mode, tmp_path):
    indices = np.random.default_rng(0).integers(3, size=(6, 8))
    image = Image.fromarray((100 * indices).astype("u1")).convert(mode)
    image.save(tmp_path / "first.png")
    label_map = LabelMap(tmp_path / "first.png", (8, 6))
    np.testing.assert_array_equal(label_map.first_mask, indices)
    label_map.write_mask(indices, tmp_path / "later.png")
    np.testing.assert_array_equal(
        Image.open(tmp_path / "later.png").convert("RGB"), image.convert("RGB")
    )


@given(arrays("u1", (2, 5, 5), elements=st.integers(0, 3)))
def test_iou_matches_set_definition(masks):
    (iou := IouAccumulator()).add_masks(*masks)
    pixels = {n: [set(np.flatnonzero(mask == n)) for mask in masks] for n in (1, 2, 3)}
    assert iou.compute_means() == {
        n: len(a & b) / len(a | b) for n, (a, b) in pixels.items() if a | b
    }

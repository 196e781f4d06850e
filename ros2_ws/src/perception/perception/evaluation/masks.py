"""Segmentation mask files, and their intersection over union."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from perception.errors import PerceptionError
from perception.geometry import Array
from perception.ros_io.bags.reader import make_natural_sort_key

MAX_LABELS = 32


class LabelMap:
    """The labels of the first mask: grey values, palette indices or colours."""

    def __init__(self, path: Path, size: tuple[int, int]) -> None:
        self._size, image = size, _open_mask(path, size)
        self._mode, self._palette = image.mode, image.getpalette()
        self._is_colored = len(image.getbands()) > 1
        values = self._decode_labels(image)
        self.values = np.union1d(values, [0])  # so that index 0 is the background
        if len(self.values) > MAX_LABELS + 1:
            raise PerceptionError(
                f"{path} has {len(self.values) - 1} labels, but the maximum is {MAX_LABELS}. "
                "Save it as a PNG without anti-aliasing, which adds values, as JPEG does."
            )
        if values.min() == values.max():
            raise PerceptionError(f"{path} has no labels: all pixels have the same value.")
        self.first_mask = np.searchsorted(self.values, values)

    def get_label_name(self, index: int) -> str:
        value = int(self.values[index])
        return f"#{value:06x}" if self._is_colored else str(value)

    def read_mask(self, path: Path) -> Array:
        """Return [H, W] indices into `values`. Labels absent from the first mask are background."""
        image = _open_mask(path, self._size)
        if (len(image.getbands()) > 1) != self._is_colored:
            raise PerceptionError(
                f"{path} is in mode {image.mode}, but the first mask in {self._mode}."
            )
        values = self._decode_labels(image)
        return np.asarray(np.searchsorted(self.values, values) * np.isin(values, self.values))

    def write_mask(self, indices: Array, path: Path) -> None:
        values = self.values[indices]
        if self._is_colored:
            values = values[..., None] >> np.array([16, 8, 0]) & 255
        image = Image.fromarray(values.astype("u2" if values.max() > 255 else "u1"))
        if self._palette:
            image.putpalette(self._palette)
        image.save(path, compress_level=1)

    def _decode_labels(self, image: Image.Image) -> Array:
        if not self._is_colored:
            return np.asarray(image).astype(np.int64)
        red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA"), np.int64), 2, 0)
        return np.asarray((red << 16 | green << 8 | blue) * (alpha > 127))


class IouAccumulator:
    """Accumulates IoU per label, over the frames in which either mask has that label."""

    def __init__(self) -> None:
        self._scores: dict[int, list[float]] = defaultdict(list)

    def add_masks(self, predicted: Array, target: Array) -> None:
        intersection, *areas = (
            np.bincount(x.ravel(), minlength=MAX_LABELS + 1)
            for x in (predicted[predicted == target], predicted, target)
        )
        union = sum(areas) - intersection
        for label in np.flatnonzero(union[1:]).tolist():
            self._scores[label + 1].append(intersection[label + 1] / union[label + 1])

    def compute_means(self) -> dict[int, float]:
        return {label: float(np.mean(scores)) for label, scores in sorted(self._scores.items())}


def list_mask_files(directory: Path) -> list[Path]:
    files = [x for x in directory.iterdir() if x.suffix.lower() == ".png" and x.name[0] != "."]
    if not files:
        raise PerceptionError(f"{directory} contains no PNG masks.")
    return sorted(files, key=make_natural_sort_key)


def _open_mask(path: Path, size: tuple[int, int]) -> Image.Image:
    try:
        with Image.open(path) as image:
            if image.size != size:
                sizes = ("×".join(map(str, x)) for x in (image.size, size))
                raise PerceptionError("{} is {}, but the frames are {}.".format(path, *sizes))
            return image.copy()
    except (OSError, Image.DecompressionBombError) as error:
        raise PerceptionError(f"Cannot read the mask {path}: {error}") from error

import json

import numpy as np
import pytest
from PIL import Image

from perception.cli.main import main
from support.data import get_external_data_path
from support.disk import limit_file_size, read_tree
from support.videos import write_video

SMALL_ENCODER_OPTIONS = "--blocks 4 --size 224 168 --engine pytorch"


@pytest.fixture
def track_command(tmp_path):
    (tmp_path / "truth").mkdir()
    for index, mask in enumerate(write_video(tmp_path / "clip.mp4")):
        Image.fromarray(200 * mask).save(tmp_path / f"truth/{index}.png")
    return f"track {tmp_path}/clip.mp4 --out {tmp_path}/out {SMALL_ENCODER_OPTIONS}"


def test_track_propagates_mask_and_point(track_command, tmp_path):
    argv = f"{track_command} --mask {tmp_path}/truth/0.png --truth {tmp_path}/truth --point 56 84"
    assert main(argv.split()) == 0
    output_directory = tmp_path / "out"
    assert json.loads((output_directory / "summary.json").read_text())["iou"]["200"] > 0.7
    masks = [np.asarray(Image.open(file)) for file in sorted(output_directory.glob("masks/*.png"))]
    assert (len(masks), set(np.unique(masks))) == (6, {0, 200})
    last = np.loadtxt(output_directory / "points.csv", delimiter=",", skiprows=1)[-1]
    np.testing.assert_allclose(last, [5, 0, 56 + 40, 84], atol=10)
    assert (output_directory / "overlay.mp4").stat().st_size > 1000


def test_track_reaches_minimum_iou_on_real_bag(tmp_path):
    masks = get_external_data_path("shelf_extras/masks")
    argv = [
        "track",
        get_external_data_path("shelf_bag"),
        "--mask",
        min(masks.iterdir()),
        "--truth",
        masks,
    ]
    assert main([*map(str, argv), "--engine", "pytorch", "--out", str(tmp_path)]) == 0
    assert json.loads((tmp_path / "summary.json").read_text())["mean_iou"] >= 0.7


@pytest.mark.parametrize(
    ("argv", "expected_error"),
    [
        ("", "Pass the first frame's --mask"),
        ("--point 500 5", "within 224×168"),
        ("--mask {tmp}/small.png", "is 8×8, but the frames are 224×168"),
        ("--mask {tmp}/empty.png", "has no labels"),
        ("--mask {tmp}/soft.jpg", "without anti-aliasing"),
        ("--mask {tmp}/clip.mp4", "Cannot read the mask"),
        ("--mask {tmp}/truth/0.png --truth {tmp}", "has 2 masks, for 6 frames"),
        ("--mask {tmp}/out/masks/0.png", "contains the input"),
        ("--point 5 5", "is not from an earlier `perception track`"),
    ],
)
def test_track_reports_invalid_input_and_keeps_previous_output(
    track_command, tmp_path, capsys, argv, expected_error
):
    Image.new("L", (8, 8)).save(tmp_path / "small.png")
    Image.new("L", (224, 168)).save(tmp_path / "empty.png")
    Image.linear_gradient("L").resize((224, 168)).save(tmp_path / "soft.jpg")
    (tmp_path / "out/masks").mkdir(parents=True)
    Image.new("L", (224, 168)).save(tmp_path / "out/masks/0.png")
    summary = {"frames": 1} if "earlier" in expected_error else {"frames": 1, "encoder": {}}
    (tmp_path / "out/summary.json").write_text(json.dumps(summary))
    before = read_tree(tmp_path / "out")
    assert main([*track_command.split(), "--overwrite", *argv.format(tmp=tmp_path).split()]) == 1
    assert expected_error in capsys.readouterr().err
    assert read_tree(tmp_path / "out") == before


def test_track_reports_incomplete_video(track_command, tmp_path, capsys):
    with limit_file_size(1000):
        assert main([*track_command.split(), "--point", "56", "84"]) == 1
    assert f"{tmp_path}/out/overlay.mp4: The video is incomplete" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()

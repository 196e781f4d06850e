"""Small LeRobot data sets in other people's layouts, written without the package under test."""

import json

import av
import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from perception.robots.franka import FR3

FPS, LENGTH, EPISODE_COUNT = 10, 6, 2
JOINTS = FR3.home + np.linspace(0, 0.2, LENGTH)[:, None] * [1, 1, -1, 1, 0.5, 1, -1]
WIDTHS = np.array([0.08, 0.08, 0.06, 0.03, 0.03, 0.03])
POSES = FR3.forward_kinematics(JOINTS)
JOINT_NAMES = [f"joint_{number}.pos" for number in range(1, 8)]
CAMERA_KEY = "observation.images.front"


def make_color(episode, row):
    """Its colour identifies the episode and the row."""
    return np.full((48, 64, 3), (40 + 30 * row, 60 + 100 * episode, 200), np.uint8)


def write_video(path, frames, codec="libx264", pixel_format="yuv420p", options=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, FPS, options or {"g": "4", "crf": "10"})
        context = stream.codec_context
        context.width, context.height, context.pix_fmt = 64, 48, pixel_format
        for frame in frames:
            frame_format = "rgb24" if frame.ndim == 3 else pixel_format
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, frame_format)))
        container.mux(stream.encode())


def write_dataset(
    directory, features, version="v3.0", robot_type="franka", cameras=(CAMERA_KEY,), dtype="video"
):
    """`features` maps a key to its [LENGTH, columns] values and its names, for every episode."""
    (directory / "meta").mkdir(parents=True)
    is_v3 = version == "v3.0"
    v3_name, v2_name = (
        "chunk-{chunk_index:03d}/file-{file_index:03d}",
        "episode_{episode_index:06d}",
    )
    v2_chunk = "chunk-{episode_chunk:03d}"
    data_path = f"data/{v3_name if is_v3 else f'{v2_chunk}/{v2_name}'}.parquet"
    video_name = f"{{video_key}}/{v3_name}" if is_v3 else f"{v2_chunk}/{{video_key}}/{v2_name}"
    info = {"codebase_version": version, "robot_type": robot_type, "fps": FPS}
    info |= {"data_path": data_path, "video_path": f"videos/{video_name}.mp4"}
    info["features"] = {key: {"dtype": dtype, "shape": [48, 64, 3]} for key in cameras} | {
        key: {"dtype": "float32", "shape": [values[0].size], "names": names}
        for key, (values, names) in features.items()
    }
    (directory / "meta/info.json").write_text(json.dumps(info))

    episodes = range(EPISODE_COUNT)
    for group in [episodes] if is_v3 else [[episode] for episode in episodes]:
        fields = {"chunk_index": 0, "file_index": 0, "episode_chunk": 0, "episode_index": group[0]}
        colors = [make_color(episode, row) for episode in group for row in range(LENGTH)]
        columns = {
            key: values.astype("f4").tolist() * len(group) for key, (values, _) in features.items()
        }
        columns["timestamp"] = np.tile(np.arange(LENGTH, dtype="f4") / FPS, len(group))
        columns["episode_index"] = columns["task_index"] = np.repeat(group, LENGTH)
        for key in cameras:
            if dtype == "video":
                write_video(directory / info["video_path"].format(video_key=key, **fields), colors)
            else:
                files = [cv2.imencode(".png", color[..., ::-1])[1].tobytes() for color in colors]
                columns[key] = [{"bytes": file, "path": "frame.png"} for file in files]
        write_table(directory / data_path.format(**fields), pa.table(columns))

    records = [{"episode_index": x, "tasks": [f"task {x}"], "length": LENGTH} for x in episodes]
    if not is_v3:
        (directory / "meta/episodes.jsonl").write_text("\n".join(map(json.dumps, records)))
        return directory
    for record in records:
        for prefix in ("data", *(f"videos/{key}" for key in cameras)):
            record |= {f"{prefix}/chunk_index": 0, f"{prefix}/file_index": 0}
            record[f"{prefix}/from_timestamp"] = record["episode_index"] * LENGTH / FPS
    write_table(
        directory / "meta/episodes/chunk-000/file-000.parquet", pa.Table.from_pylist(records)
    )
    return directory


def write_table(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=4)  # so that a row group spans two episodes


def make_state(*columns, names=None):
    return {"observation.state": (np.column_stack(columns), names)}


def make_joint_state(gripper_values=WIDTHS):
    return make_state(JOINTS, gripper_values, names=[*JOINT_NAMES, "gripper.pos"])


def read_episode(episode):
    reader = episode.open_reader()
    return list(reader.observations), reader.read_labels()

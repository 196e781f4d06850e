"""One frame to 3D tokens and an action chunk, with no ROS 2."""

import json
from pathlib import Path

from PIL import Image

from perception.api import Pipeline, make_frame

directory = Path(__file__).parent / "frame"
state = json.loads((directory / "state.json").read_text())
color, depth = Image.open(directory / "color.jpg"), Image.open(directory / "depth.png")

pipeline = Pipeline()
pipeline.instruct("put the red cube in the tray")
frame = make_frame(color, depth, state["intrinsics"], state["camera_pose"])
tokens = pipeline.tokens(frame, state["joints"], state["width"], time=0.0)
chunk = pipeline.act(tokens)
print("Features:", tuple(tokens.features.shape), "Points:", tuple(tokens.centres().shape))
print("The hand should go to:", chunk.poses[-1, :3, 3].round(3).tolist())

from contextlib import closing

import numpy as np

from perception.config.rig import Box, load_rig
from perception.control.collision import NearestObstacle
from perception.control.markers import SafetyMarkerBuilder
from perception.evaluation import view_messages
from perception.evaluation.rerun_logger import RerunLogger
from perception.vision.samples import load_sample_observations


def test_rerun_logger_records_every_live_view_message(tmp_path, monkeypatch):
    monkeypatch.setenv("RERUN_STRICT", "1")  # raises for invalid data, instead of a warning
    keep_out = {"wall": Box(min=(0, 0.5, 0), max=(1, 0.6, 1))}
    safety = SafetyMarkerBuilder(load_rig().model_copy(update={"keep_out": keep_out}))
    observation, plan = next(iter(load_sample_observations(1))), np.eye(3)
    with closing(RerunLogger(tmp_path / "run.rrd")) as logger:
        logger.set_stamp(1)
        logger.log_image(view_messages.build_view_image(observation, "base", None, plan, ""))
        logger.log_points(view_messages.build_view_points(observation, "base"))
        logger.log_markers(view_messages.build_plan_markers("base", plan))
        logger.log_markers(safety.build_markers(NearestObstacle(plan[0], plan[1], 0.1)))
        logger.log_markers(safety.build_markers(None))
    content = (tmp_path / "run.rrd").read_bytes()
    for name in ("image", "points", "plan", "workspace", "keep_out", "nearest_obstacle"):
        assert f"/{name}".encode() in content

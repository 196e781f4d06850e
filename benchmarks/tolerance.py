"""Task success against camera extrinsics error and depth bias."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.tables import print_table
from perception.engines.runtime import choose_runtime
from perception.geometry import displace_pose
from perception.policies.pipeline import create_pipeline
from perception.policies.waypoint.model import WaypointModel
from perception.sensors.synchronizer import ObservationSynchronizer
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.types import DEFAULT_STEP_SECONDS
from perception.utils.parallel import parallel_map

FIRST_SEED = 195_000
ERRORS = {
    "Shift, mm": (5, 10, 15, 25),
    "Turn, °": (0.5, 1, 1.5, 2.5),
    "Depth bias, %": (0.5, 1, 2, 3),
}


def _count_successes(episode_count, job):
    """Runs `stack` with an error in a random direction, added to the default few millimetres."""
    (error_type, magnitude), pipeline, successes = (
        job,
        create_pipeline(WaypointModel.load(), 1, choose_runtime()),
        0,
    )
    for seed in range(FIRST_SEED, FIRST_SEED + episode_count):
        direction = np.random.default_rng(seed).normal(size=3)
        errors = (
            magnitude
            * np.equal(error_type, range(3))[:, None]
            * direction
            / np.linalg.norm(direction)
        )
        scale = 1 + np.sign(direction[0]) * magnitude / 100 * (error_type == 2)
        episode = SimEpisode(EpisodeConfig("stack", "unseen"), seed)
        episode.time_limit, synchronizer = 10.0, ObservationSynchronizer(episode.rig)
        pipeline.reset()
        pipeline.policy.set_instruction(episode.task.instruction)

        def select_action(synchronizer=synchronizer, errors=errors, scale=scale):
            (frame,) = (observation := synchronizer.poll_observation()).frames
            pose = displace_pose(frame.pose, errors[0] / 1000, np.radians(errors[1]))
            frame = replace(frame, pose=pose, depth_scale=scale * frame.depth_scale)
            chunk = pipeline(replace(observation, frames=(frame,)))
            return None if pipeline.policy.is_latched else chunk

        successes += episode.run(synchronizer.add_message, select_action, DEFAULT_STEP_SECONDS)
    return successes


def _render_chart(curves, episode_count):
    elements = []
    for column, (label, points) in enumerate(curves.items()):
        positions = [
            (50 + 270 * column + 200 * x / points[-1][0], 130 - 110 * y / episode_count)
            for x, y in points
        ]
        left = 50 + 270 * column
        line = " ".join(f"{x:.0f},{y:.0f}" for x, y in positions)
        elements.append(f'<path d="M{left} 15V130h210" fill="none" stroke="#888"/>')
        elements.append(f'<polyline points="{line}" fill="none" stroke="#38d" stroke-width="2"/>')
        elements.append(f'<text x="{left + 100}" y="168">{label}</text>')
        for (magnitude, successes), (x, y) in zip(points, positions, strict=True):
            elements.append(f'<text x="{x:.0f}" y="147">{magnitude:g}</text>')
            elements.append(f'<text x="{x + 9:.0f}" y="{y - 6:.0f}">{successes}</text>')
    style = 'font-family="sans-serif" font-size="13" fill="#888" text-anchor="middle"'
    elements.append(
        f'<text transform="translate(20 75) rotate(-90)">Successes of {episode_count}</text>'
    )
    svg_tag = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 830 175" {style}>'
    return "\n".join([svg_tag, *elements, "</svg>\n"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=12)
    parser.add_argument("--chart", type=Path, help="an SVG file to write")
    arguments = parser.parse_args()
    jobs = [
        (0, 0),
        *(
            (error_type, magnitude)
            for error_type, sizes in enumerate(ERRORS.values())
            for magnitude in sizes
        ),
    ]
    baseline, *successes = parallel_map(
        partial(_count_successes, arguments.episodes), jobs, "errors"
    )
    curves = {
        label: [(0, baseline), *((x, successes.pop(0)) for x in sizes)]
        for label, sizes in ERRORS.items()
    }
    rows = [[label, *point] for label, points in curves.items() for point in points]
    print_table(f"Successes of {arguments.episodes}", ["Error", "Size", "Successes"], rows)
    if arguments.chart:
        arguments.chart.write_text(_render_chart(curves, arguments.episodes))

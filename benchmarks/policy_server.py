"""`python -m benchmarks.policy_server [EPISODES]`: success on `place` by a server's latency."""

import sys
import threading

import numpy as np

from perception.datasets.lerobot.state_vector import encode_states
from perception.evaluation.closed_loop import run_remote_closed_loop
from perception.policies.remote.config import ServerConfig
from perception.policies.remote.server import create_server
from perception.sim.episode import EpisodeConfig, SimEpisode


class PickAndPlacePolicy:
    """A stateless LeRobot policy for `place`, which reads the cube's position from `task`."""

    def __init__(self, task):
        self.task = task
        self.grasp, self.release = task.generate_waypoints(None)

    def __call__(self, request):
        position, width = (
            np.array(request["observation.state"][:3]),
            request["observation.state"][9],
        )
        cube = self.task.world.data.body(self.task.task_objects[0].body).xpos.copy()
        actions = []
        for _ in range(16):
            is_held = width < 0.05 and np.linalg.norm(cube - position) < 0.03
            is_placed = np.linalg.norm((cube - self.release.position)[:2]) < 0.02
            waypoint = self.release if is_held or is_placed else self.grasp
            offset = waypoint.position - position
            is_closed = is_held != (np.linalg.norm(offset) < 0.008) and (is_held or not is_placed)
            if is_placed and not is_held:
                offset = np.array([0, 0, 0.15 + offset[2]]) * (width > 0.07)
            elif (distance := np.linalg.norm(offset[:2])) > 0.008:
                offset[2] += min(0.12, 3 * distance)
                offset[:2] *= offset[2] < 0.04
            step = offset * min(1, 0.025 / (np.linalg.norm(offset) + 1e-9))
            position, cube = position + step, cube + step * is_held
            width = np.clip(width + (-0.008 if is_closed else 0.008), 0.04, 0.08)
            pose = waypoint._replace(position=position).pose
            actions.append(encode_states(pose, 0 if is_closed else 0.08))
        return {"actions": np.array(actions)}


def run_episode(seed, latency):
    """Returns the seconds to success, or None."""
    episode = SimEpisode(EpisodeConfig("place", "unseen"), seed)
    metadata = {"preset": "lerobot", "fps": 10}
    with create_server(PickAndPlacePolicy(episode.task), metadata, port=0) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        failure = run_remote_closed_loop(episode, ServerConfig(url, latency=latency))
    return None if failure else episode.task.elapsed


def main(episode_count=5):
    for latency in (0.1, 0.3, 0.5):
        results = [run_episode(100_000 + index, latency) for index in range(episode_count)]
        durations = [seconds for seconds in results if seconds]
        print(f"{latency} s: {len(durations)} of {episode_count}, in {np.mean(durations):.1f} s")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))

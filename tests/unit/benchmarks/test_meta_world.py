import json

import numpy as np
import pytest
from benchmarks.meta_world import demonstrations, evaluation
from benchmarks.meta_world.__main__ import MODEL_DIRECTORY, build_parser
from benchmarks.meta_world.agents import Agent
from benchmarks.meta_world.client import MAX_EPISODE_STEPS, MetaWorldClient
from benchmarks.meta_world.conversions import (
    ACTION_REPEAT,
    ACTION_SCALE,
    CLOSE_ACTION,
    OPEN_ACTION,
    STEP_SECONDS,
    convert_chunk_to_action,
    make_observation,
)
from benchmarks.meta_world.flat import compute_height_map
from benchmarks.meta_world.tasks import HARD_TASKS, INSTRUCTIONS, TIERS

from perception.policies.dense.training.labels import SAMPLE_PERIOD, compute_labels
from perception.policies.factory import load_model
from perception.policies.hold import HoldReason
from perception.policies.language.matcher import InstructionMatcher
from perception.types import ActionChunk
from support.dense import DENSE_CONFIG

GOAL = np.array([0.2, 0.3, 0.1])
WIDTH, HEIGHT, CAMERA_HEIGHT = 64, 48, 0.8
FAILING_SEED = 1


class FakeServer:
    """A connection to a hand that lags its setpoint. The expert takes it to `GOAL`, and closes."""

    def __init__(self):
        self.render_count = 0

    def send(self, request):
        self._reply = getattr(self, request[0])(*request[1:])

    def recv(self):
        return self._reply

    def reset(self, task, seed):
        self.position, self.setpoint, self.seed = np.zeros(3), np.zeros(3), seed
        return self.position, self.setpoint, 1.0

    def step(self, action):
        distance = np.linalg.norm(GOAL - self.position)
        action = np.clip(action or [*10 * (GOAL - self.position), np.sign(0.1 - distance)], -1, 1)
        self.setpoint = self.setpoint + ACTION_SCALE * action[:3]
        self.position = self.position + 0.3 * (self.setpoint - self.position)
        state = self.position, self.setpoint, 0.5 if action[3] > 0 else 1.0
        return state, action.tolist(), bool(distance < 0.05) and self.seed != FAILING_SEED

    def get_camera_parameters(self):
        return WIDTH, HEIGHT, 60.0, [0, 1e-6, CAMERA_HEIGHT], [0, 0, 0]

    def render_frame(self):
        self.render_count += 1
        return bytes(WIDTH * HEIGHT * 3), np.full(WIDTH * HEIGHT, 0.7, "f4").tobytes()


class LatchingAgent(Agent):
    def reset(self, task):
        self.call_count = 0

    def select_action(self, observation, state):
        self.call_count += 1
        self.hold_reason, self.is_latched = HoldReason.DONE, self.call_count == 2
        return [-1, 0, 0, 1]


@pytest.fixture
def server():
    return FakeServer()


@pytest.fixture(autouse=True)
def client(server, monkeypatch, tmp_path):
    client = MetaWorldClient(server)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for module in (demonstrations, evaluation):
        monkeypatch.setattr(module, "get_client", lambda: client)
    return client


def test_tiers_have_published_sizes():
    assert [len(tier) for tier in TIERS.values()] == [28, 11, 6, 5]
    assert (len(INSTRUCTIONS), len(HARD_TASKS)) == (50, 11)


def test_each_instruction_matches_only_its_own_task():
    sentences = list(INSTRUCTIONS.values())
    matcher = InstructionMatcher(sentences)
    assert len(set(sentences)) == len(sentences)
    assert [matcher.match_instruction(x).sentence for x in sentences] == sentences


def test_list_demonstrations_skips_expert_failures_without_rendering(server):
    episodes = demonstrations.list_demonstrations("push", 3)
    assert [x.seed for x in episodes] == [0, 2, 3]
    assert len({x.read_metadata().fingerprint for x in episodes}) == 3
    assert server.render_count == 0


def test_demonstration_renders_each_used_frame_once(server):
    (episode,) = demonstrations.list_demonstrations("push", 1)
    for _ in range(2):
        reader = episode.open_reader()
        stamps = [x.stamp_ns for x in reader.observations]
        assert np.diff(stamps) == pytest.approx(0.2e9)
        assert server.render_count == len(stamps) == episode.read_metadata().frame_count
        assert reader.read_labels().instructions == (INSTRUCTIONS["push"],)


def test_replayed_dense_labels_reproduce_expert_path(client):
    (episode,) = demonstrations.list_demonstrations("push", 1)
    recorded = episode.open_reader().read_labels()
    labels = compute_labels(
        recorded.measured_trajectory, recorded.commanded_trajectory, DENSE_CONFIG
    )
    times = DENSE_CONFIG.memory.step * np.arange(1, DENSE_CONFIG.horizon + 1)
    client.reset("push", episode.seed)
    for step in range(0, episode.step_count, ACTION_REPEAT):
        targets = labels.targets[round(step * STEP_SECONDS / SAMPLE_PERIOD)]
        poses = np.tile(np.eye(4), (len(targets), 1, 1))
        poses[:, :3] = targets[:, :12].reshape(-1, 3, 4)
        chunk = ActionChunk(0, times, poses, targets[:, 12])
        action = convert_chunk_to_action(chunk, client.states[-1], None)
        for _ in range(ACTION_REPEAT):
            client.step(action)
    positions = np.array([x.position for x in client.states])
    assert positions == pytest.approx(recorded.measured_trajectory.poses[:, :3, 3], abs=0.008)
    assert (client.actions[0][3], client.actions[-1][3]) == (OPEN_ACTION, CLOSE_ACTION)


@pytest.mark.parametrize(("previous_action", "expected"), [(None, -1), ([1, 1, 1, 1], 1)])
def test_hold_gives_zero_motion_and_keeps_gripper_command(previous_action, expected):
    action = convert_chunk_to_action(ActionChunk.make_hold(0), None, previous_action)
    assert action == [0, 0, 0, expected]


def test_latched_episode_runs_to_step_limit_without_rendering(server, client):
    result = evaluation.run_episode(LatchingAgent(), "push", 170_000)
    assert result == {"seed": 170_000, "success": False, "steps": MAX_EPISODE_STEPS, "hold": "done"}
    assert (server.render_count, client.actions[-1]) == (2, [0, 0, 0, 1])


def test_evaluate_task_reuses_only_same_agents_episodes(server, tmp_path):
    for key, episode_count, expected_run_count in (("a", 2, 2), ("a", 3, 3), ("b", 1, 4)):
        seeds = range(170_000, 170_000 + episode_count)
        results = evaluation.evaluate_task(LatchingAgent, key, "push", seeds, tmp_path)
        assert [x["seed"] for x in results] == list(seeds)
        assert server.render_count == 2 * expected_run_count


def test_summary_weights_tiers_equally():
    outcomes = {"reach": [True, True], "door-open": [True, False], "push": [False, False]}
    summary = evaluation.summarize_results(
        {task: [{"success": x} for x in values] for task, values in outcomes.items()}
    )
    assert json.loads(json.dumps(summary)) == summary
    assert (summary["episodes"], summary["successes"]) == (6, 3)
    assert summary["tasks"]["door-open"] == {"episodes": 2, "successes": 1}
    assert (summary["tiers"], summary["tier_mean"]) == ({"easy": 0.75, "hard": 0}, 0.375)


def test_height_map_is_in_base_frame(client):
    client.reset("push", 0)
    observation = make_observation(client.states, client.camera, *client.render_images())
    assert compute_height_map(observation.frames[0]) == pytest.approx(0.1, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [(["--seed", "5"], "demonstrations"), (["--episodes", "0"], "positive"), (["psh"], "push")],
)
def test_evaluate_rejects_invalid_arguments(arguments, expected_message, capsys):
    with pytest.raises(SystemExit):
        build_parser().parse_args(["evaluate", *arguments, "--out", "out"])
    assert expected_message in capsys.readouterr().err.splitlines()[-1]


def test_committed_model_loads_and_knows_every_task():
    config = load_model(MODEL_DIRECTORY, "policy").config
    assert set(config.language.sentences) == set(INSTRUCTIONS.values())

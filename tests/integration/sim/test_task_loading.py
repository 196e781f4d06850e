import sys
from pathlib import Path

import pytest

from perception.cli.main import main
from perception.errors import PerceptionError
from perception.sim.episode import EpisodeConfig, SimEpisode
from perception.sim.expert import ScriptedExpert
from perception.sim.tasks import get_task

ROOT = Path(__file__).parents[3]
EXAMPLE = "examples.own_task:MatTask"
USER_MODULE = """
from perception.sim.objects import LayoutError
from perception.sim.tasks import base

class Incomplete(base.Task):
    def is_done(self): return False

class NoWaypoints(Incomplete):
    def build_scene(self, builder): return "wait", []
    def generate_waypoints(self, rng): return iter(())

class NoLayout(NoWaypoints):
    def build_scene(self, builder): raise LayoutError

class BadTemplate(NoWaypoints):
    def build_scene(self, builder): return "lift the {0}", []

class BadShape(NoWaypoints):
    def build_scene(self, builder): builder.add_object("red", "torus")
"""


@pytest.fixture
def user_modules(tmp_path, monkeypatch):
    (tmp_path / "user_tasks.py").write_text(USER_MODULE)
    (tmp_path / "broken_tasks.py").write_text("\nimport missing_dependency\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("perception.sim.tasks.base._MAX_LAYOUT_ATTEMPTS", 5)
    yield
    sys.modules.pop("user_tasks", None)


def test_collect_loads_example_task_from_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert main(f"collect --task {EXAMPLE} --episodes 1 --rate 1 --out {tmp_path}".split()) == 0
    assert (tmp_path / "examples.own_task.MatTask_000000" / "metadata.yaml").exists()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("juggle", "or module:Class"),
        ("user_tasks.py:NoWaypoints", "not of the form module:Class"),
        ("tasks/user:NoWaypoints", "not of the form module:Class"),
        ("user_tasks:", "not of the form module:Class"),
        ("absent.tasks:Lift", "neither in .* nor on PYTHONPATH"),
        ("broken_tasks:Lift", r"missing_dependency.*broken_tasks.py:2"),
        ("user_tasks:Lift", "named 'Lift'. It has Incomplete, NoWaypoints"),
        ("user_tasks:LayoutError", "no subclass of"),
        ("user_tasks:Incomplete", "must implement build_scene, generate_waypoints"),
    ],
)
def test_get_task_reports_invalid_name(name, message, user_modules):
    search_path = list(sys.path)
    with pytest.raises(PerceptionError, match=message):
        get_task(name)
    assert sys.path == search_path


@pytest.mark.parametrize(
    ("class_name", "message"),
    [
        ("NoWaypoints", "yielded no waypoint"),
        ("NoLayout", "found no layout"),
        ("BadTemplate", "invalid for 0 objects"),
        ("BadShape", "Unknown shape 'torus'"),
    ],
)
def test_episode_reports_invalid_task(class_name, message, user_modules):
    with pytest.raises(PerceptionError, match=message):
        ScriptedExpert(
            SimEpisode(EpisodeConfig(f"user_tasks:{class_name}"), 0).task
        ).select_action()

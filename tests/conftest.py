import fcntl
import gc
import os
from pathlib import Path

import pytest
from hypothesis import settings

from perception.utils.allocator import reuse_large_buffers

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# Libraries size their thread pools by the cores that they may use, so workers do not compete.
if worker := os.environ.get("PYTEST_XDIST_WORKER"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[int(worker[2:]) :: 2] or [0])

# As `main` does, so that a test's speed does not depend on whether a command has run before it.
reuse_large_buffers()
gc.set_threshold(20_000)

pytest.register_assert_rewrite("support")


def pytest_collection_modifyitems(items):
    """Runs the slowest tier first, so that short files balance the workers' load at the end."""
    items.sort(key=lambda item: ("/system/" not in item.nodeid, "/unit/" in item.nodeid))


@pytest.fixture(scope="session", autouse=True)
def _temporary_state_directory(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def world_model():
    from perception.policies.mpc.model import WorldModel

    return WorldModel.load()


@pytest.fixture(scope="session")
def model():
    from perception.policies.waypoint.model import WaypointModel

    return WaypointModel.load()


@pytest.fixture(scope="session")
def stack(model):
    from perception.engines.runtime import choose_runtime
    from perception.policies.pipeline import create_pipeline

    return create_pipeline(model, 1, choose_runtime("openvino"), "put the red cube in the tray")


def get_or_build_directory(tmp_path_factory, name, build):
    """Calls `build` with an empty directory once per run, in the first worker that needs it."""
    base_directory = tmp_path_factory.getbasetemp()
    directory = (base_directory.parent if worker else base_directory) / name
    with directory.with_suffix(".lock").open("w") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        if not directory.exists():
            build(staging_directory := tmp_path_factory.mktemp(name))
            staging_directory.rename(directory)
    return directory


@pytest.fixture(scope="session")
def demonstrations(tmp_path_factory):
    """A directory of three scripted `place` bags."""
    from perception.sim.collect import collect_demonstrations
    from perception.sim.episode import EpisodeConfig

    def collect_bags(directory):
        config = EpisodeConfig("place", "unseen")
        assert collect_demonstrations(config, range(7000, 7003), directory) == 3

    return get_or_build_directory(tmp_path_factory, "demonstrations", collect_bags)


@pytest.fixture(scope="session")
def toy_plugin():
    """Installs the toy architecture, for this process and for those that it starts."""
    directory = str(Path(__file__).with_name("plugins"))
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(directory)
        patch.setenv("PYTHONPATH", directory, prepend=os.pathsep)
        yield


@pytest.fixture(scope="session")
def toy_model(toy_plugin, demonstrations, tmp_path_factory):
    """The directory of a toy policy, trained on the first demonstration."""
    from perception.cli.main import main
    from perception.datasets import feature_cache

    def train_model(directory):
        bag, cache_directory = (
            min(demonstrations.glob("place_*")),
            tmp_path_factory.mktemp("features"),
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(feature_cache, "get_cache_directory", lambda name: cache_directory)
            patch.setattr(feature_cache, "_MAX_COPIES", 1)
            command = f"train policy {bag} --architecture toy --steps 400 --out {directory}"
            assert main(command.split()) == 0

    return get_or_build_directory(tmp_path_factory, "toy_model", train_model)

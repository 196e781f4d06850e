import json
import os
import subprocess
import sys

import numpy as np
import pytest

from perception.cli.main import main
from perception.errors import PerceptionError
from perception.ros_io.bags.reader import Bag
from perception.utils.parallel import parallel_map
from support.data import ROOT
from support.namespaces import build_isolated_command, get_clean_environment
from support.with_cluster import build_feature_cache


def test_ray_results_match_local_results_after_worker_kill(demonstrations, tmp_path):
    pytest.importorskip("ray")
    command = build_isolated_command(
        sys.executable, ROOT / "tests/support/with_cluster.py", tmp_path
    )
    output = subprocess.check_output(command, env=get_clean_environment(), text=True)
    assert "Wrote 2 of 2 demonstrations" in output
    assert "job 7 failed" in output

    names = sorted(bag.name for bag in demonstrations.iterdir())[:2]
    assert sorted(bag.name for bag in (tmp_path / "bags").iterdir()) == names
    for name in names:
        local_bag, cluster_bag = Bag(demonstrations / name), Bag(tmp_path / "bags" / name)
        assert list(local_bag.read_messages(local_bag.topics)) == list(
            cluster_bag.read_messages(cluster_bag.topics)
        )
    bags = [str(demonstrations / name) for name in names]
    assert main(["replay", *bags, "--out", str(tmp_path / "local")]) == 0
    for index, name in enumerate(names):
        files = (tmp_path / x / f"{index:03d}_{name}/actions.npz" for x in ("local", "report"))
        np.testing.assert_array_equal(*(np.load(file)["poses"] for file in files))
    local_path = build_feature_cache(tmp_path / "bags" / names[0], tmp_path / "local_features")
    assert local_path.read_bytes() == (tmp_path / "features" / local_path.name).read_bytes() != b""
    scores = json.loads((tmp_path / "scores/summary.json").read_text())
    assert (scores["episodes"], scores["successes"]) == (1, 1)


@pytest.mark.parametrize("address", ["127.0.0.1:1", "nonsense"])
def test_collect_reports_unreachable_ray_address(address, tmp_path):
    pytest.importorskip("ray")
    arguments = "collect", "--out", tmp_path, "--ray", address
    result = subprocess.run(
        build_isolated_command(sys.executable, "-m", "perception", *arguments),
        capture_output=True,
        text=True,
    )
    assert (result.returncode, f"Cannot join a Ray cluster at {address}" in result.stderr) == (
        1,
        True,
    )


def test_parallel_map_reports_killed_worker(monkeypatch):
    monkeypatch.setenv("PERCEPTION_CORES", "2")
    with pytest.raises(PerceptionError, match="worker process was killed"):
        parallel_map(os._exit, [9, 9], "", min_jobs_per_worker=1)

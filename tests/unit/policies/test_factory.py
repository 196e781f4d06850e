import json

import pytest

from perception.errors import PerceptionError
from perception.policies.factory import load_config
from support.data import ROOT


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        (
            {"architecture": "act"},
            "no architecture 'act'. Those installed are dense, waypoint, .*toy",
        ),
        ({"version": 99}, "format version 99, which this release cannot read. Upgrade"),
        ({"architecture": "toy", "version": 2}, "format version 2, which this release cannot"),
        ({"kind": "planner"}, "holds a planner, but this needs a policy"),
    ],
)
def test_load_config_rejects_unknown_format(toy_plugin, tmp_path, fields, expected_error):
    config = json.loads((ROOT / "models/policy/model.json").read_text())
    (tmp_path / "model.json").write_text(json.dumps(config | fields))
    with pytest.raises(PerceptionError, match=expected_error):
        load_config(tmp_path, "policy")

import pytest
import torch

from perception.policies.factory import get_policy_class, load_model


@pytest.mark.parametrize("kind", ["policy", "planner"])
def test_model_with_other_layer_sizes_loads_and_runs(kind, tmp_path):
    shipped = load_model(None, kind)
    fields = shipped.config.model_dump()
    for section in ("point_encoder", "hidden_sizes"):
        # All different, so that a layer that takes the wrong size fails.
        fields[section] = {name: 3 + 2 * index for index, name in enumerate(fields[section])}
    config = shipped.config_class(**fields)
    type(shipped)(config, shipped.network_class(config)).save(tmp_path)
    model = load_model(tmp_path, kind)
    assert sum(map(torch.numel, model.network.parameters())) < 0.5 * sum(
        map(torch.numel, shipped.network.parameters())
    )
    for network in get_policy_class(model).build_networks(model, 1):
        assert all(x.isfinite().all() for x in network.module(*network.sample_inputs[0]))

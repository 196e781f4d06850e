"""The shipped models give the outputs that version 0.1.0 computed, on PyTorch in fp32."""

from support.release import assert_matches_release, compute_planner_outputs, compute_policy_outputs


def test_shipped_policy_matches_release_outputs():
    assert_matches_release(compute_policy_outputs(), "shipped_policy")


def test_shipped_planner_matches_release_outputs():
    assert_matches_release(compute_planner_outputs(), "shipped_planner")

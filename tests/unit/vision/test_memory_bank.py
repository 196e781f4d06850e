from itertools import accumulate, pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from perception.types import SECOND
from perception.vision.config import MemoryConfig
from perception.vision.memory_bank import EMPTY_STAMP_NS, MemoryBank
from support.sensor_data import MS, T0

CONFIG = MemoryConfig(window=2.0)
gap_lists = st.lists(st.one_of(st.integers(5, 150), st.integers(5, 3000)), min_size=1, max_size=80)


def run_memory_bank(stamps, descriptors=None):
    bank = MemoryBank(CONFIG, torch.device("cpu"))
    if descriptors is None:
        descriptors = torch.randn(len(stamps), 8, generator=torch.Generator().manual_seed(0))
    memories = [bank.update(stamp, x) for stamp, x in zip(stamps, descriptors, strict=True)]
    return [
        ([s for s in m.past_stamps_ns.tolist() if s != EMPTY_STAMP_NS], m.is_inserted)
        for m in memories
    ], descriptors


@given(gap_lists)
def test_memory_bank_matches_reference_algorithm(gaps_ms):
    stamps = [T0 + MS * time for time in accumulate(gaps_ms)]
    results, descriptors = run_memory_bank(stamps)
    unit_descriptors = dict(zip(stamps, torch.nn.functional.normalize(descriptors), strict=True))
    frames = []
    for stamp, (past_stamps, is_inserted) in zip(stamps, results, strict=True):
        expected = [
            past_stamp for past_stamp in frames if stamp - past_stamp <= CONFIG.window * SECOND
        ] + [stamp]
        while len(expected) > CONFIG.past_frames + 1:
            del expected[
                np.argmax(
                    [unit_descriptors[a] @ unit_descriptors[b] for a, b in pairwise(expected)]
                )
            ]
        assert [*past_stamps, stamp] == expected
        frames = expected if is_inserted else frames


@given(gap_lists)
def test_memory_bank_keeps_bounded_ordered_recent_frames(gaps_ms):
    stamps = [T0 + MS * time for time in accumulate(gaps_ms)]
    for stamp, (past_stamps, _) in zip(stamps, run_memory_bank(stamps)[0], strict=True):
        assert past_stamps == sorted(set(past_stamps))
        assert len(past_stamps) <= CONFIG.past_frames
        assert all(0 < stamp - past_stamp <= CONFIG.window * SECOND for past_stamp in past_stamps)


@pytest.mark.parametrize("rate", [10, 15, 30, 60])
def test_memory_bank_inserts_at_10_hz_at_any_camera_rate(rate):
    jitter = np.random.default_rng(0).integers(-2 * MS, 2 * MS, 10 * rate).tolist()
    stamps = [T0 + index * SECOND // rate + jitter[index] for index in range(10 * rate)]
    assert sum(is_inserted for _, is_inserted in run_memory_bank(stamps)[0]) in (100, 101)


def test_memory_bank_keeps_distinct_frame_in_static_scene():
    stamps = [T0 + index * 100 * MS for index in range(20)]
    scenes = torch.eye(2)[[0] + [1] * 19]
    assert run_memory_bank(stamps, scenes)[0][-1][0][0] == T0


def test_memory_bank_clears_on_backward_time_jump():
    stamps = [T0 + index * 100 * MS for index in (0, 1, 2, 3, 4, 1, 2)]
    assert [past_stamps for past_stamps, _ in run_memory_bank(stamps)[0][-2:]] == [[], [stamps[-2]]]

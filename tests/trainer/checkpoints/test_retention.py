import random

import pytest
from meshloop.trainer.checkpoints.retention import Retention, parse_duration

from meshloop import UserError


def test_the_newest_the_best_and_one_for_each_interval_stay():
    saved_at = {step: 10.0 * step for step in range(1, 11)}
    assert Retention(2, 35, keep_best=True).expired(saved_at, best_step=2) == [3, 4, 6, 7, 8]
    assert Retention(None).expired(saved_at, None) == []


@pytest.mark.parametrize("seed", range(20))
def test_pruning_after_each_save_keeps_what_pruning_once_would(seed):
    generator = random.Random(seed)
    retention = Retention(generator.randint(1, 4), generator.uniform(1, 30))
    everything, kept, now = {}, {}, 0
    for step in range(60):
        now += generator.uniform(0, 5)
        everything[step] = kept[step] = now
        for expired in retention.expired(kept, None):
            del kept[expired]
        assert step in kept
    assert set(kept) == set(everything) - set(retention.expired(everything, None))


def test_durations_and_folder_names():
    assert [parse_duration("knob", text) for text in ("12h", "90", 5, "2d", None)] == [
        43200,
        90,
        5,
        172800,
        None,
    ]
    with pytest.raises(UserError, match="knob must be a duration"):
        parse_duration("knob", "soon")
    with pytest.raises(UserError, match="plain folder name"):
        Retention(todelete_subdir="../elsewhere")

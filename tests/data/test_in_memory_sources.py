import numpy as np
import pytest

import deftly
from deftly.errors import InputError

STATE = np.arange(30, dtype=np.float32).reshape(10, 3)


def test_concatenated_arrays_open_and_reads_return_copies():
    data = deftly.open_dataset({"state": STATE, "action": STATE, "episode_ends": [4, 4, 10]})
    data[0]["state"][:] = 0
    assert len(data) == 2
    assert np.array_equal(data[0]["state"], STATE[:4])


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([], "no episodes"),
        ({"state": STATE}, "episode_ends"),
        ({"state": STATE, "episode_ends": [6, 4]}, "never decrease"),
        ([{"state": STATE, "action": STATE[:5]}], "episode 0.*differ in length"),
        ([{"state": STATE}, {"state": STATE[:, :2]}], r"Episode 1 has state \(2,\).*state \(3,\)"),
        ("no/such/path", "no dataset at"),
    ],
)
def test_invalid_sources_are_rejected(source, message):
    with pytest.raises(InputError, match=message):
        deftly.open_dataset(source)

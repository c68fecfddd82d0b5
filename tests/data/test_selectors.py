import numpy as np
import pytest

from deftly.data.selectors import parse_selector
from deftly.errors import InputError

STATE = np.arange(30, dtype=np.float32).reshape(10, 3)


@pytest.mark.parametrize(
    ("text", "name", "dims"),
    [("state", "state", (0, 1, 2)), ("tip = state[1:]", "tip", (1, 2)), ("state[-1, 0]", "state", (2, 0))],
)
def test_selectors_slice_and_rename(text, name, dims):
    selector = parse_selector(text, {"state": (3,)})
    assert selector.name == name
    assert np.array_equal(selector.select_values(STATE), STATE[:, dims])


@pytest.mark.parametrize("text", ["stat", "state[3]", "state[1:4]", "state[]", "state[0,0]", "state[a]", "state[0"])
def test_error_quotes_the_invalid_selector(text):
    with pytest.raises(InputError, match="stat"):
        parse_selector(text, {"state": (3,)})

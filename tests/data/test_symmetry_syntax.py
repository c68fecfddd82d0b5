import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from deftly.data.symmetry import apply_symmetry
from deftly.errors import InputError

STATE = np.arange(30, dtype=np.float32).reshape(10, 3)


@given(st.text("state[]=:,-+;01 pi/.", max_size=30))
def test_arbitrary_text_is_applied_or_raises_input_error(text):
    try:
        result = apply_symmetry("state" + text, {"state": STATE})
    except InputError as error:
        assert str(error)
    else:
        assert result["state"].shape == STATE.shape


def test_assignments_are_simultaneous_and_must_be_invertible():
    mirrored = apply_symmetry("state[0,1] = 512 - state[1,0]; state[2] = -pi/2 + state[2]", {"state": STATE})
    assert mirrored["state"][1] == pytest.approx([508, 509, 5 - np.pi / 2])
    with pytest.raises(InputError, match="is not invertible"):
        apply_symmetry("state[0] = state[1]", {"state": STATE})

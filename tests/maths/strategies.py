"""Seeded Hypothesis inputs. Shapes are fixed by each test, so that nothing recompiles between examples."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

seeded_settings = settings(derandomize=True, deadline=None, database=None, max_examples=25)
unit_floats = st.floats(0, 1, width=32, allow_subnormal=False)


def float_arrays(*shape, limit=8):
    """Generates multiples of 1/64 in [−limit, limit], which float32 represents exactly."""
    return arrays(np.int32, shape, elements=st.integers(-64 * limit, 64 * limit)).map(
        lambda integers: np.float32(integers / 64)
    )


def bool_arrays(*shape):
    return arrays(bool, shape)

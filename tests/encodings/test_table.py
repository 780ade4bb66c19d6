"""The way between a network's choices and a plan's layouts."""

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from shardsat import Layout
from shardsat.base.deadline import Deadline
from shardsat.encodings.table import TableEncoding
from tests.support.problems import problem_of, questions


@given(questions(most_ops=3, meshes=["2", "2x2"], most_pins=0), st.integers(0, 2**32))
def test_choices_is_the_inverse_of_layouts(question, seed):
    graph, mesh, options = question
    encoding = TableEncoding(problem_of(graph, mesh, **options), Deadline())
    assume(encoding.network.sizes.all())
    layouts = encoding.layouts(np.random.default_rng(seed).integers(encoding.network.sizes))
    assert encoding.layouts(encoding.choices(layouts)) == layouts
    with pytest.raises(ValueError, match="cannot have the layouts"):
        encoding.choices(layouts | {0: Layout((("elsewhere",),))})

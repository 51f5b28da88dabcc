from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from awq.quantize import allocate

OPTIONS = st.lists(st.tuples(st.integers(1, 300), st.floats(0, 1)), min_size=1, max_size=4)


def totals(items, choice):
    return tuple(map(sum, zip(*(options[index] for options, index in zip(items, choice, strict=True)), strict=True)))


def knapsack(items, least, most):
    sizes, losses = ([[option[part] for option in options] for options in items] for part in (0, 1))
    return totals(items, allocate.knapsack(sizes, losses, least, most))


@given(items=st.lists(OPTIONS, min_size=1, max_size=4), room=st.integers(0, 900), slack=st.integers(0, 200))
@settings(derandomize=True, deadline=None, database=None, max_examples=150)
def test_the_choice_is_the_best_of_all_that_fit(items, room, slack):
    most = sum(min(options)[0] for options in items) + room
    fitting = [each for choice in product(*map(range, map(len, items))) if (each := totals(items, choice))[0] <= most]
    allowed = [each for each in fitting if each[0] >= most - slack] or fitting
    size, loss = knapsack(items, most - slack, most)
    assert size in dict(allowed) and loss == pytest.approx(min(loss for _, loss in allowed))


@given(room=st.integers(0, 10**10))
@settings(derandomize=True, deadline=None, database=None, max_examples=5)
def test_coarse_steps_never_overspend(room):
    items = [[(bits * (10**8 + index), 4.0**-bits) for bits in (2, 3, 4, 8)] for index in range(20)]
    most = sum(options[0][0] for options in items) + room
    assert most - 4.1 * 10**8 < knapsack(items, 0, most)[0] <= most

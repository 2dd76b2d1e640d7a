from itertools import combinations, product
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sparsegate.models.outline import EvenRouting


def test_experts_hit_is_the_mean_over_all_choices():
    choices = list(combinations(range(5), 2))
    wanted = fmean(len(set().union(*tokens)) for tokens in product(choices, repeat=3))
    assert EvenRouting(5, 2, 1).experts_hit(3) == pytest.approx(wanted)


@given(st.sampled_from([1, 2, 4]), st.sampled_from([1, 2, 4, 8]), st.data())
def test_devices_reached_is_the_mean_over_all_choices(groups, devices, data):
    top_groups = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, 8 // groups * top_groups))
    wanted = fmean(
        len({expert * devices // 8 for expert in chosen})
        for kept in combinations(range(groups), top_groups)
        for chosen in combinations([each for each in range(8) if each * groups // 8 in kept], top_k)
    )
    assert EvenRouting(8, top_k, 1, groups, top_groups).devices_reached(devices) == pytest.approx(wanted)

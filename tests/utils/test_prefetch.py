from itertools import count

import pytest

from egokit.utils.prefetch import prefetch_map


def test_prefetch_map_keeps_order_and_bounds_lookahead():
    inputs = count()
    results = prefetch_map(lambda value: value * value, inputs, thread_count=3, buffer_size=5)
    assert [next(results) for _ in range(4)] == [0, 1, 4, 9]
    assert next(inputs) == 4 + 5


def test_prefetch_map_raises_at_position_of_failing_input():
    results = prefetch_map(lambda value: 1 / value, [1, 0, 2], thread_count=2)
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)

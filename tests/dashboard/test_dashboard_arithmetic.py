"""Fits, crossovers, axes and wording."""

import numpy as np
import pytest

from longwatch.dashboard.figures.style import value_axis
from longwatch.dashboard.table import Column, Entry, Table
from longwatch.results.params import baseline
from longwatch.results.sweeps.curves import CurvePoint, find_axes, find_curves, find_effects
from longwatch.results.wording import percent, size

LENGTHS = (1000, 2000, 4000, 8000)


def readings(values, **settings):
    return [CurvePoint({"context_length": x, **settings}, y, 0) for x, y in zip(LENGTHS, values, strict=False)]


def test_the_exponent_is_the_least_squares_slope_and_leaves_failures_out():
    (curve,) = find_curves(readings([1.0, 3.1, None, 40.0]), "context_length")
    assert curve.exponent == pytest.approx(np.polyfit(np.log([1000, 2000, 8000]), np.log([1, 3.1, 40]), 1)[0])


@pytest.mark.parametrize(
    ("sparse", "crossover"),
    [
        ([3, 6, 12, 24], 3000),  # 3n against n², with n in thousands.
        ([0.9, 6, 12, 24], 3000),  # An early win that does not last.
        ([0.99, 3.9, 12, 24], 2000),  # Level until sparsity sets in.
        ([1.01, 3.9, 12, 24], 2000),  # Chance in the level part moves nothing.
        ([3, 6, None, 24], None),  # A failure on the way.
        ([0.5, 1, 2, 4], None),
        ([2, 5, 17, 65], None),
        ([1.02, 3.9, 15.5, 61], None),  # Within the noise.
    ],
)
def test_the_crossover_is_where_sparse_wins_for_good(sparse, crossover):
    cells = readings(sparse, attn_type="sparse") + readings([1, 4, 16, 64], attn_type="dense")
    (effect,) = find_effects(find_curves(cells, "context_length"), baseline(one.params for one in cells))
    assert effect.crossover == pytest.approx(crossover)


def test_a_setting_is_only_held_against_cells_that_are_otherwise_equal():
    cells = readings([4, 8, 16], attn_type="dense", kv_cache_dtype="auto", chunk_size=512)
    cells += readings([1, 2], attn_type="sparse", kv_cache_dtype="fp8", chunk_size=512)
    cells += readings([9], attn_type="sparse", kv_cache_dtype="auto", chunk_size=32)
    (effect,) = find_effects(find_curves(cells, "context_length"), baseline(one.params for one in cells))
    assert (effect.switched, effect.ratios) == (("attn_type", "kv_cache_dtype"), {1000: 0.25, 2000: 0.25})


def test_another_projects_numeric_parameter_is_an_axis_where_it_varies():
    assert find_axes([{"n": 1, "threads": 2, "fast": True}, {"n": 8, "threads": 2, "fast": False}]) == ["n"]


@pytest.mark.parametrize(
    ("values", "unit", "log", "ticks"),
    [
        ([0.011, 0.019], "seconds", False, ["10 ms", "12 ms", "14 ms", "16 ms", "18 ms", "20 ms"]),
        ([2**28, 2**31], "bytes", True, ["256 MiB", "512 MiB", "1 GiB", "2 GiB"]),
        ([100, 300], "tokens/s", False, [f"{rate} tokens/s" for rate in range(100, 301, 50)]),
    ],
)
def test_ticks_are_round_numbers_of_a_human_unit(values, unit, log, ticks):
    assert value_axis(values, unit, log=log)["ticktext"] == ticks


def test_sizes_and_changes_read_as_people_say_them():
    assert [size(one) for one in (131072, 2**20, 8000, 0.5)] == ["128K", "1M", "8,000", "0.5"]
    assert [percent(one) for one in (1.5, 0.974, 1.0001, 12.0, None)] == ["+50%", "−2.6%", "0%", "12.0×", "from 0"]


def test_a_table_sorts_by_value_not_by_text_with_empty_fields_last():
    entries = [Entry(None), Entry(0.9, "900 ms"), Entry(2.0, "2 s")]
    table = Table([Column("time", "Time")], [{"time": entry} for entry in entries])
    assert table.sorted("-time").to_csv().split() == ["time", "2.0", "0.9", '""']

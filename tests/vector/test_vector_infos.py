import numpy as np
import pytest
from vector_envs import assert_same

from nbrollout.envs import infos, vector_infos


def through_workers(rows, split):
    parts = [rows[:split], rows[split:]]
    return infos.join([infos.pack(part) for part in parts], list(map(len, parts)))


def objects(*values):
    return np.fromiter(values, object)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 0.7], np.array([0, 0.7])),
        ([False, 3], np.array([0, 3])),
        ([np.float32(0.5), 0.1], np.array([0.5, 0.1])),
        ([np.uint8(1), -300], np.array([1, -300])),
        ([1, float("nan")], np.array([1, np.nan])),
        ([np.zeros(2, int), np.full(2, 0.7)], np.array([[0, 0], [0.7, 0.7]])),
        ([np.array(["a"]), np.array(["long"])], np.array([["a"], ["long"]])),
        ([2**53 + 1, 0.5], objects(2**53 + 1, 0.5)),
        ([2**70, 1], objects(2**70, 1)),
        ([1.5, None], objects(1.5, None)),
        ([1, "12"], objects(1, "12")),
        ([{"a": 1}, 2], objects({"a": 1}, 2)),
        ([np.zeros(2), 5.0], objects(np.zeros(2), 5.0)),
        ([np.zeros(2), np.ones(3)], objects(np.zeros(2), np.ones(3))),
    ],
)
def test_batching_keeps_every_envs_value(values, expected):
    batched = vector_infos.batch(through_workers([{"x": value} for value in values], 1), 2)
    assert_same(batched, {"x": expected, "_x": np.ones(2, bool)})


@pytest.mark.parametrize("kind", [bool, int, float, np.float32, np.float64, np.int8, np.uint16, np.int32, np.uint64])
def test_a_table_gives_back_values_and_types(kind):
    rows = [{"a": kind(index), 3: 0.1 * index} for index in range(3)]
    table = through_workers(rows, 2)
    assert isinstance(table, infos.InfoTable)
    assert_same(infos.unpack(table, 3), rows)
    assert_same(vector_infos.batch(table, 3), vector_infos.batch(rows, 3))


def test_empty_infos_pack_to_nothing():
    assert through_workers([{}, {}, {}], 1) is None


def test_a_table_keeps_numbers_apart_from_other_values():
    rows = [
        {"text": str(n), "a": np.float16(n), "mixed": n or 0.5, "flag": np.bool_(n), "array": np.full(2, n), "b": n}
        for n in (0, 1, 0, 3)
    ]
    table = through_workers(rows, 2)
    assert len(table.objects) == 3 * len(rows)
    assert_same(infos.unpack(table, 4), rows)
    assert_same(vector_infos.batch(table, 4), vector_infos.batch(rows, 4))

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from nbrollout import TransferError
from nbrollout.serialization import decode, encode


def read_only(array):
    array.flags.writeable = False
    return array


LAYOUTS = [
    lambda a: a,
    lambda a: a.T,
    lambda a: np.repeat(a[None], 5000, 0),
    lambda a: np.repeat(a[None], 5000, 0).T,
    lambda a: np.repeat(a[None], 5000, 0)[::2],
    lambda a: np.broadcast_to(a, (3000, *a.shape)),
    read_only,
]
ARRAYS = st.builds(
    lambda array, layout: layout(array),
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.array_dtypes(), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
    ),
    st.sampled_from(LAYOUTS),
)
VALUES = st.recursive(
    ARRAYS | st.none() | st.integers() | st.text(max_size=5) | st.builds(np.float16, st.integers(0, 9)),
    lambda inner: (
        st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(st.integers(), inner, max_size=3)
    ),
    max_leaves=4,
)


def check(copy, value):
    assert type(copy) is type(value)
    if isinstance(value, np.ndarray):
        assert (copy.shape, copy.dtype.newbyteorder("=")) == (value.shape, value.dtype.newbyteorder("="))
        assert copy.astype(value.dtype).tobytes() == value.tobytes()
        assert copy.flags.writeable
        assert not np.shares_memory(copy, value)
    elif isinstance(value, dict):
        check(list(copy.items()), list(value.items()))
    elif isinstance(value, list | tuple):
        for pair in zip(copy, value, strict=True):
            check(*pair)
    else:
        assert copy == value


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(VALUES, st.sampled_from([bytes, bytearray]), st.booleans())
def test_what_is_decoded_equals_what_was_encoded(value, received_as, with_code):
    frames = encode((value, (lambda: 1) if with_code else None), "the result")
    check(decode([received_as(frame) for frame in frames])[0], value)


def test_a_large_array_is_a_frame_of_its_own_and_is_not_copied():
    array = np.zeros(10**5)
    header, frame = encode({"observations": array}, "the result")
    assert len(header) < 500
    assert np.shares_memory(np.frombuffer(frame), array)


def test_a_reply_that_cannot_travel_is_refused_with_the_path():
    with pytest.raises(TransferError, match=r"Can't send the result → infos\[0\] → steps: it is a running generator"):
        encode({"infos": [{"steps": (i for i in range(3))}]}, "the result")


def test_plain_messages_import_nothing_heavy(fresh_worker):
    heavy = "{'dill', 'cloudpickle', 'tensorflow', 'keras', 'IPython', 'gymnasium', 'numpy.random'} & set(sys.modules)"
    assert not fresh_worker(f"""
        import collections, dataclasses, enum, http, sys, numpy as np
        from nbrollout.serialization import decode, encode
        from nbrollout.worker.protocol import Failure
        plain = [np.zeros(10**5), np.float32(1), ValueError("x"), collections.OrderedDict(), http.HTTPStatus.OK, len,
                 Failure, enum.unique, range(2), np.dtype(int), np.array([None])]
        decode([bytes(frame) for frame in encode(plain, "the result")])
        {heavy}
    """)
    assert fresh_worker(f"""
        import gymnasium as gym
        spaces = [gym.spaces.Dict(a=gym.spaces.Discrete(2), seed=0), gym.spaces.Box(0, 1)]
        assert decode(encode(spaces, "the result"))[0].sample() == spaces[0].sample()
        {heavy}
    """) == {"gymnasium", "numpy.random"}


def test_opening_a_payload_needs_no_dill(nb, fresh_worker):
    payload = nb.cell("class A:\n    def f(self): return 1\npack(A(), 'policy')")
    assert fresh_worker("import sys\npayload.open().f(), 'dill' in sys.modules", payload=payload) == (1, False)

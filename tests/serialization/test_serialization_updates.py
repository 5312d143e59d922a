"""Fingerprints, updates and streams, for objects that use no TensorFlow."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nbrollout.serialization import Receiver, Sender

POLICY = """
import dataclasses, types
@dataclasses.dataclass
class Config: gain: float = 1
config, w, table, seen, EPSILON = Config(), np.ones((200, 200)), {"a": [1]}, {1}, 0.0
def helper(x, scale=1): return x * scale
def make(k): return lambda: k
box, unrelated = make([1]), 0
def policy(): return repr((helper(config.gain), w.sum(), w.shape, w.dtype, table, seen, EPSILON, box(), Config.gain))
"""


@pytest.mark.parametrize(
    "change",
    [
        "EPSILON = 0.1",
        "EPSILON = 0",
        "w[150, 3] += 1",
        "w = w.reshape(100, 400)",
        "w = w.view('int64')",
        "config.gain = 2",
        "Config.gain = 2",
        "table['a'].append(2)",
        "seen.add(2)",
        "box()[0] = 2",
        "helper.__defaults__ = (2,)",
        "def helper(x): return -x",
    ],
)
def test_any_change_that_the_policy_can_see_reaches_the_worker(nb, change):
    nb.cell(POLICY)
    nb.watch()
    nb.sync()
    before = nb.worker("policy()")
    nb.cell(f"{change}\nNone")
    nb.sync()
    assert nb.worker("policy()") == nb.cell("policy()") != before


def test_nothing_is_sent_when_nothing_that_the_policy_sees_has_changed(nb):
    nb.cell(POLICY)
    nb.watch()
    nb.sync()
    for use in ("policy()", "unrelated += 1", "w = w.copy()", "import colorsys", "dataclasses.asdict(config)"):
        nb.cell(use)
        assert nb.sync() is None, use


def test_a_large_array_is_not_sent_again_when_something_else_changed(nb):
    nb.cell(POLICY)
    nb.watch()
    assert nb.sync().payload.nbytes > 320_000
    for epsilon in (1, 2):
        nb.cell(f"EPSILON = {epsilon}")
        assert nb.sync().payload.nbytes < 32_000
    assert nb.worker("policy()") == nb.cell("policy()")


@pytest.mark.slow
def test_a_data_frame_is_followed(nb):
    pytest.importorskip("pandas")
    nb.cell("import pandas as pd\nt = pd.DataFrame({'a': [1.0, 2], 'b': ['x', 'y']})\npolicy = lambda: t.a.sum()")
    nb.watch()
    nb.sync()
    nb.cell("t.loc[0, 'a'] = 5")
    nb.sync()
    assert nb.worker("policy()") == 7


def test_a_cached_factory_runs_again_only_when_what_it_reads_has_changed(nb):
    nb.cell("""
        size, gain = 1, 1
        @functools.cache
        def build(): sys.builds += 1; return size
        def policy(): return build() * gain
    """)
    nb.watch()
    nb.worker("sys.builds = 0")
    for change, expected in (("pass", (1, 1)), ("gain = 2", (2, 1)), ("size = 3", (6, 2)), ("gain = 1", (3, 2))):
        nb.cell(change)
        nb.sync()
        assert nb.worker("policy(), sys.builds") == expected


@pytest.mark.parametrize("body", ["state['ready'] = True", "global state; state = {'ready': True}"])
def test_a_cached_function_that_fills_a_global_fills_each_new_copy_of_it(nb, body):
    nb.cell(f"state = {{}}\n@functools.cache\ndef load(): {body}\ndef policy(): load(); return state['ready'], gain")
    nb.watch()
    for gain in (1, 2):
        nb.cell(f"gain = {gain}")
        nb.sync()
        assert nb.worker("policy()") == (True, gain)


def test_a_cached_factory_runs_once_for_many_requests(nb):
    nb.cell("@functools.cache\ndef build(): sys.builds += 1\ndef task(): build(); return sys.builds")
    nb.worker("sys.builds = 0")
    assert [nb.worker("decode(frames)()", frames=nb.cell("encode(task, 'task')")) for _ in range(3)] == [1, 1, 1]


def test_an_update_out_of_order_is_refused():
    sender, policy = Sender("policy"), [np.zeros(10**5), 1]
    first = sender.snapshot(policy)
    policy[1] = 2
    with pytest.raises(ValueError, match="never applied"):
        Receiver(None).apply(sender.snapshot(policy).since(first))


@settings(derandomize=True, deadline=None, database=None, max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 2), st.sets(st.integers(0, 1))), max_size=8))
def test_receivers_that_skip_snapshots_still_end_up_current(schedule):
    sender, policy = Sender("policy"), [np.zeros(size) for size in (1, 10**4, 10**4, 10**4)]
    receivers, held = [Receiver(None), Receiver(None)], [None, None]
    for index, value, who in schedule:
        policy[index][0] = value
        snapshot = sender.snapshot(policy)
        for each in who:
            if update := snapshot.since(held[each]):
                receivers[each].apply(update)
            held[each] = snapshot
            assert [array[0] for array in receivers[each].value] == [array[0] for array in policy]


GENERATORS = [
    "g = np.random.default_rng(0)\ndraw = lambda: g.random()",
    "draw = np.random.Generator(np.random.Philox(0)).normal",
    "g = np.random.default_rng(0)\ndraw = lambda: g.spawn(1)[0].random()",
    "g = np.random.RandomState(0)\ndraw = lambda: g.randn()",
    "import random\ndraw = functools.partial(random.Random(0).gauss, 0, 1)",
    "import random\ndraw = random.Random(0).random",
    "space = gym.spaces.Box(0, 1, (), 'float64', seed=0)\ndraw = lambda: float(space.sample())",
    "space = gym.spaces.Dict(a=gym.spaces.Box(0, 1, (), 'float64'))\ndraw = lambda: float(space.sample()['a'])",
]


@pytest.mark.parametrize("cell", GENERATORS)
@pytest.mark.slow
def test_carried_generators_differ_by_seed_repeat_and_are_never_rewound(nb, cell):
    nb.cell(f"{cell}\ngain = 1\ndef policy(): return gain and draw()")
    runs = []
    for seed, change in ((0, "gain += 1"), (1, "gain += 1"), (0, "pass")):
        nb.watch(seed)
        runs.append([])
        for _ in range(3):
            nb.cell(change)
            nb.sync()
            runs[-1].append(nb.worker("policy()"))
    assert runs[0] == runs[2]
    assert len({*runs[0], *runs[1]}) == 6


@pytest.mark.parametrize("cell", GENERATORS)
@pytest.mark.slow
def test_borrowed_streams_depend_on_their_seed_alone_and_leave_no_trace(nb, cell):
    nb.cell(cell)
    nb.send("draw")
    nb.worker("""
        seed = np.random.SeedSequence
        streams, twin = RngRegistry(seed(0)), RngRegistry(seed(0))
        a, b, c = payload.open(streams), payload.open(twin), payload.open(RngRegistry(seed(7)))
        first = a(), b()
        with streams.borrowed(seed(7)): borrowed = a(), c()
        after = a(), b()
        streams.reseed(seed(0))
    """)
    first, borrowed, after, again = nb.worker("first, borrowed, after, a()")
    assert (first[0], borrowed[0], after[0], again) == (first[1], borrowed[1], after[1], first[0])
    assert len({first, borrowed, after}) == 3


@pytest.mark.parametrize("cell", GENERATORS)
@pytest.mark.slow
def test_without_streams_a_generator_keeps_its_state(nb, cell):
    nb.cell(f"{cell}\ndraw()")
    nb.send("draw")
    assert nb.worker("draw(), draw()") == nb.cell("draw(), draw()")


def test_a_trial_copy_does_not_take_a_class_away_from_its_stream(nb):
    nb.cell("rng = np.random.default_rng(0)\nclass A:\n    def __call__(self): return rng.random()\npolicy = A()")
    draws = set()
    for seed in (0, 1):
        nb.watch(seed)
        draws.add(nb.worker("Receiver(None).apply(update)\npolicy()", update=nb.sync()))
    assert len(draws) == 2


def test_two_generators_get_two_streams_and_one_generator_one(nb):
    nb.cell("a, b = np.random.default_rng(0), np.random.default_rng(0)\nall = a, b, a")
    nb.send("all", "RngRegistry(np.random.SeedSequence(0))")
    assert nb.worker("all[0] is all[2], all[0].random() != all[1].random()") == (True, True)


def test_functions_of_the_global_generators_use_the_workers_own(nb):
    nb.cell(
        "from numpy.random import rand\nfrom random import random, gauss\ndraw = lambda: (rand(), random(), gauss())"
    )
    nb.send("draw", "RngRegistry(np.random.SeedSequence(0))")
    seed = "import random; random.seed(3); np.random.seed(3)\n"
    assert nb.worker(seed + "draw()") == nb.worker(seed + "np.random.rand(), random.random(), random.gauss()")

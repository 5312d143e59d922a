"""Each cell defines `probe`, whose copy must give in the worker the value that is written beside it."""

import pytest
from two_processes import Raised

CELLS = {
    "globals_and_helpers": (
        """
        GAIN = 3
        def helper(x): return np.sum(x) * GAIN
        def probe(): return int(helper([1, 2]))
        """,
        9,
    ),
    "shared_mutable_global": (
        """
        seen = []
        def add(): seen.append(1)
        def count(): return len(seen)
        def probe(): add(); add(); return count()
        """,
        2,
    ),
    "rebound_global": (
        """
        n = 5
        def bump():
            global n
            n += 1
        def probe(): bump(); return n
        """,
        6,
    ),
    "global_that_is_only_assigned": (
        """
        def probe():
            global leftover
            leftover = 1
            return "ran"
        leftover = (i for i in range(3))
        """,
        "ran",
    ),
    "shared_closure": (
        """
        def make():
            n = 0
            def up():
                nonlocal n
                n += 1
            return up, lambda: n
        up, read = make()
        up()
        def probe(): up(); return read()
        """,
        2,
    ),
    "submodule": (
        """
        import xml.dom.minidom, wsgiref.util
        def probe(): return xml.dom.minidom.parseString("<a/>").firstChild.tagName, wsgiref.util.guess_scheme({})
        """,
        ("a", "http"),
    ),
    "submodule_of_a_module_held_by_an_object": (
        """
        import email.mime.text, types
        holder = types.SimpleNamespace(package=email)
        def probe(): return holder.package.mime.text.MIMEText("a").get_payload()
        """,
        "a",
    ),
    "recursion": (
        """
        def even(n): return n == 0 or odd(n - 1)
        def odd(n): return n != 0 and even(n - 1)
        @functools.cache
        def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)
        def probe(): return even(10), fib(60)
        """,
        (True, 1548008755920),
    ),
    "comprehensions_and_inner_classes": (
        """
        A, B = 2, 3
        def probe():
            class Inner:
                b = B
            return [A * i for i in range(2)], Inner.b
        """,
        ([0, 2], 3),
    ),
    "defaults_attributes_and_decorators": (
        """
        import contextlib
        def twice(f):
            @functools.wraps(f)
            def wrapper(*a, **k): return 2 * f(*a, **k)
            return wrapper
        @twice
        def f(x=2, *, y=3): "Text."; return x * y
        f.calls = 7
        @contextlib.contextmanager
        def scope(): yield 4
        @functools.singledispatch
        def kind(x): return "other"
        @kind.register
        def _(x: int): return "int"
        part, each = functools.partial(f, y=5), np.vectorize(lambda x: x + 1)
        each([1])
        def probe():
            with scope() as four:
                return f(), f.calls, f.__doc__, four, kind(1), kind(""), part(), each([1]).tolist()
        """,
        (12, 7, "Text.", 4, "int", "other", 20, [2]),
    ),
    "annotations": (
        """
        import typing, numpy.typing as npt
        Obs, P, T = typing.NewType("Obs", int), typing.ParamSpec("P"), typing.TypeVar("T", bound="Later")
        Ts = typing.TypeVarTuple("Ts")
        def probe(a: Obs = 1, b: typing.Callable[P, T] | None = None, c: npt.NDArray[np.float32] = None,
                  d: typing.Optional["Later"] = None, e: tuple[*Ts] = (), *args: P.args) -> int | None:
            return Obs(a)
        """,
        1,
    ),
    "redefined_helper": (
        """
        def helper(): return 1
        old = helper
        def helper(): return 2
        def probe(): return old(), helper()
        """,
        (1, 2),
    ),
    "name_that_is_never_reached": ("def probe(flag=False): return undefined if flag else 1", 1),
    "shadowed_builtin": ("max = 3\ndef probe(): return max", 3),
    "eval_of_a_literal": ("gain, text = 4, 'gain * 2'\ndef probe(): return eval(text), globals()['gain']", (8, 4)),
    "held_locks": (
        """
        import threading, queue
        lock, rlock, event, jobs = threading.Lock(), threading.RLock(), threading.Event(), queue.Queue()
        lock.acquire(); rlock.acquire(); jobs.put(3)
        def probe():
            event.set()
            with rlock, rlock:
                return lock.acquire(timeout=5), event.wait(5), jobs.get(timeout=5)
        """,
        (True, True, 3),
    ),
    "standard_containers": (
        """
        import collections as c, fractions, pathlib, re, types, operator, struct, weakref
        table = c.defaultdict(lambda: np.zeros(2)); table["a"][0] = 1
        things = (c.deque([1, 2], 2), c.Counter("aa"), re.compile("a+"), pathlib.Path("x"), fractions.Fraction(1, 2),
                  types.MappingProxyType({"k": 1}), {"v": 1}.keys(), operator.itemgetter(0), range(3), ..., type(None),
                  struct.Struct("<h"), memoryview(b"ab"), dict.fromkeys, str.upper, [1].count, weakref.WeakSet([int]))
        def probe():
            d, n, r, p, f, m, k, g, s, e, none, h, view, fromkeys, upper, count, weak = things
            return (table["a"][0] + table["b"][0], d.maxlen, n["a"], r.pattern, p.name, float(f), m["k"], list(k),
                    g([5]), len(s), e is ..., none(), h.size, bytes(view), fromkeys("a"), upper("a"), count(1),
                    len(weak))
        """,
        (1, 2, 2, "a+", "x", 0.5, 1, ["v"], 5, 3, True, None, 2, b"ab", {"a": None}, "A", 1, 1),
    ),
    "arrays": (
        """
        records = np.array([(1, 2.5)], [("a", "<i2"), ("b", ">f4")])
        arrays = [records, np.asfortranarray(np.eye(200)[:, :150]), np.arange(10)[::-3], np.array(2.0),
                  np.zeros((0, 3)), np.ma.array([1, 2], mask=[0, 1]), np.array([lambda: 1]),
                  np.array(["2020"], "M8[Y]")]
        alias = records
        def probe():
            r, f, s, z, e, m, o, t = arrays
            f[0, 0] = 2
            return (r.tolist(), r.dtype.names, alias is r, f.flags.f_contiguous, f.sum(), s.tolist(), z.shape, e.shape,
                    m.sum(), o[0](), str(t[0]))
        """,
        ([(1, 2.5)], ("a", "b"), True, True, 151, [9, 6, 3, 0], (), (0, 3), 1, 1, "2020"),
    ),
    "logger_print_and_display": (
        """
        import logging
        logger, out = logging.getLogger("mine"), sys.stdout
        def probe():
            print("", end="", file=out)
            display("shown")
            return logger.name, out is sys.stdout
        """,
        ("mine", True),
    ),
    "file_open_for_reading": (
        """
        import io
        with open("lines.txt", "w") as closed: closed.write("a\\nb\\nc\\n")
        lines, text = open("lines.txt"), io.StringIO("xy")
        lines.readline(); text.read(1)
        def probe(): return lines.readline(), closed.closed, text.read()
        """,
        ("b\n", True, "y"),
    ),
    "npz_file": (
        """
        np.savez("weights.npz", w=[1, 2])
        weights = np.load("weights.npz")
        def probe(): return weights["w"].tolist()
        """,
        [1, 2],
    ),
    "views_of_an_array": (
        """
        state = np.zeros((4, 3), order="F")
        position, corner = state[::-1, 1], state[:2].T
        def probe():
            position[-1] = 5
            return corner[1, 0], state.sum()
        """,
        (5, 5),
    ),
    "environment": ("import os\nenviron = os.environ\ndef probe(): return environ is os.environ", True),
    "sentinel": ("NONE = object()\ndef probe(x=NONE): return x is NONE", True),
    "long_chain": (
        """
        class Node:
            def __init__(self, next): self.next = next
        head = None
        for _ in range(3000): head = Node(head)
        def probe():
            n, node = 0, head
            while node: n, node = n + 1, node.next
            return n
        """,
        3000,
    ),
}


@pytest.mark.parametrize("case", CELLS)
def test_a_function_runs_in_the_worker_as_it_would_in_the_notebook(nb, case):
    cell, expected = CELLS[case]
    nb.cell(cell)
    assert not nb.send("probe").needs_tensorflow
    assert nb.worker("probe()") == expected
    assert nb.cell("fingerprint(probe) == fingerprint(probe)")
    assert nb.cell("probe()" if case != "held_locks" else "lock.release()\nprobe()") == expected


def test_each_opening_is_independent_and_shows_the_moment_of_packing(nb):
    nb.cell("seen = []\ndef add(): seen.append(1); return len(seen)\npayload = pack(add, 'add')\nseen += [1] * 5")
    code = "a, b = payload.open(), payload.open()\n[a(), a(), b()]"
    assert nb.worker(code, payload=nb.cell("payload")) == nb.cell(code) == [1, 2, 1]
    assert nb.cell("len(seen)") == 5


def test_an_evaluated_forward_reference_leaves_its_target_behind(nb):
    nb.cell("""
        import typing
        def probe(a: typing.Optional["Unsendable"] = None): return 1
        class Unsendable: running = (i for i in range(3))
        hints = typing.get_type_hints(probe)
    """)
    nb.send("probe")
    assert nb.worker("probe()") == 1


def test_a_traceback_shows_the_lines_of_the_cell(nb):
    nb.cell("def reward(distance):\n    return 1 / distance  # the cell's own line")
    nb.send("reward")
    with pytest.raises(Raised, match="return 1 / distance  # the cell's own line"):
        nb.worker("import linecache; linecache.checkcache()\nreward(0)")


def test_a_cell_is_labelled_with_its_number(nb):
    number = nb.cell("def f(): pass\nget_ipython().history_manager.input_hist_raw.__len__() - 1")
    nb.cell("from nbrollout.platform.ipython import cell_label")
    assert nb.cell("cell_label(f.__code__.co_filename), cell_label(np.__file__)") == (f"Cell In[{number}]", None)


def test_a_global_that_only_eval_can_find_is_named_in_the_error(nb):
    nb.cell("gain = 4\ndef compute(text): return eval(text)")
    nb.send("compute")
    assert nb.worker("compute('len([1])')") == 1
    with pytest.raises(Raised, match="TransferError: The notebook's variable `gain` wasn't sent"):
        nb.worker("compute('gain')")
    with pytest.raises(Raised, match="NameError"):
        nb.worker("compute('never_defined')")


def test_a_global_that_only_globals_can_find_is_named_in_the_error(nb):
    nb.cell("def reward_a(): return 1\ndef choose(name): return globals()['reward_' + name]()")
    nb.send("choose")
    with pytest.raises(Raised, match="TransferError: The notebook's variable `reward_a` wasn't sent"):
        nb.worker("choose('a')")
    with pytest.raises(Raised, match="KeyError"):
        nb.worker("choose('b')")

import pytest

CELLS = {
    "enum": (
        """
        import enum
        class Move(enum.Enum):
            UP = (0, 1); DOWN = (0, -1); NORTH = (0, 1)
            def __init__(self, dx, dy): self.dy = dy
            @property
            def back(self): return Move.DOWN if self is Move.UP else Move.UP
        class Action(enum.IntEnum): A = enum.auto(); B = enum.auto()
        class Bits(enum.Flag): X = 1; Y = 2
        class Word(enum.StrEnum): HI = enum.auto()
        table, both = {Move.UP: Action.B}, Bits.X | Bits.Y
        def probe():
            return (Move.UP.back.dy, Move.NORTH is Move.UP, table[Move((0, 1))] + 1, len(Move), Bits.X in both,
                    f"{Word.HI}", Action(1).name)
        """,
        (-1, True, 3, 2, True, "hi", "A"),
    ),
    "named_tuple": (
        """
        import collections, typing
        class Point(typing.NamedTuple):
            x: int
            y: int = 2
            def total(self): return self.x + self.y
        Step = collections.namedtuple("Transition", "a b")
        class Options(typing.TypedDict, total=False): a: int
        p, s = Point(1), Step(1, 2)
        def probe(): return p.total(), Point(5)._replace(y=1).total(), s._asdict(), repr(s), Options(a=1)
        """,
        (3, 6, {"a": 1, "b": 2}, "Transition(a=1, b=2)", {"a": 1}),
    ),
    "dataclass": (
        """
        import dataclasses as d, typing
        @d.dataclass(frozen=True, slots=True, order=True)
        class Key: a: int = 1
        @d.dataclass
        class Config:
            unit: typing.ClassVar[int] = 3
            key: Key = Key()
            _: d.KW_ONLY
            sizes: list = d.field(default_factory=lambda: [4])
        config, table = Config(), {Key(2): "two"}
        def probe():
            return d.asdict(d.replace(config, key=Key(5))), table[Key(2)], Key() < Key(2), repr(Config()), Config.unit
        """,
        ({"key": {"a": 5}, "sizes": [4]}, "two", True, "Config(key=Key(a=1), sizes=[4])", 3),
    ),
    "slots": (
        """
        class A:
            __slots__ = ("x", "__hidden", "unset")
            def __init__(self): self.x, self.__hidden = 1, 2
            def hidden(self): return self.__hidden
        a = A()
        def probe(): return a.x, a.hidden(), hasattr(a, "unset"), hasattr(a, "__dict__")
        """,
        (1, 2, False, False),
    ),
    "abstract_generic_and_protocol": (
        """
        import abc, typing, inspect
        T = typing.TypeVar("T")
        class Base(abc.ABC, typing.Generic[T]):
            @abc.abstractmethod
            def f(self) -> T: ...
        class Real(Base[int]):
            def f(self): return 1
        class Virtual: pass
        Base.register(Virtual)
        @typing.runtime_checkable
        class HasF(typing.Protocol):
            def f(self): ...
        def probe():
            return inspect.isabstract(Base), Real().f(), isinstance(Virtual(), Base), isinstance(Real(), HasF)
        """,
        (True, 1, True, True),
    ),
    "super_and_descriptors": (
        """
        class A:
            def f(self): return "a"
            @classmethod
            def make(cls): return cls()
            @staticmethod
            def s(): return K
        class B(A):
            def f(self): return "b" + super().f()
        class C(A):
            def f(self): return "c" + super(C, self).f()
        class D(B, C):
            @property
            def p(self): return self._p
            @p.setter
            def p(self, v): self._p = v * K
            @functools.cached_property
            def c(self): return K + 1
            g = functools.partialmethod(B.f)
        K = 2
        def probe():
            d = D.make(); d.p = 3
            return d.f(), d.p, d.c, D.s(), d.g()
        """,
        ("bca", 6, 3, 2, "bca"),
    ),
    "subclass_hook": (
        """
        TASKS = {}
        class Task:
            def __init_subclass__(cls, *, level):
                cls.level = level
                TASKS[cls.name] = cls
        class Easy(Task, level=1): name = "easy"
        def probe():
            class Hard(Task, level=2): name = "hard"
            return Easy.level, TASKS["easy"] is Easy, Hard.level
        """,
        (1, True, 2),
    ),
    "metaclass": (
        """
        class Meta(type):
            def __new__(meta, name, bases, body): return super().__new__(meta, name, bases, body | {"n": body["f"]()})
            def double(cls): return cls.n * 2
        class A(metaclass=Meta):
            def f(): return 4
        def probe(): return A.double()
        """,
        8,
    ),
    "class_that_holds_its_instances": (
        """
        class Cell:
            def __init__(self, n): self.n = n
            def __hash__(self): return hash(self.n)
            def __eq__(self, other): return self.n == other.n
            def is_wall(self): return self in WALLS
        Cell.ORIGIN = Cell(0)
        WALLS = {Cell(1)}
        def probe(): return Cell(1).is_wall(), Cell.ORIGIN.is_wall()
        """,
        (True, False),
    ),
    "container_whose_methods_name_it": (
        """
        class Memory(list):
            def size(self): return len(memory)
        memory = Memory([1, 2])
        def probe(): return list(memory), memory.size()
        """,
        ([1, 2], 2),
    ),
    "attribute_forwarding": (
        """
        class Proxy:
            def __init__(self, inner): self.inner = inner
            def __getattr__(self, name): return getattr(self.inner, name)
        class Dots(dict):
            __getattr__ = dict.__getitem__
            __setattr__ = dict.__setitem__
        class Loose(dict):
            __getattr__ = dict.get
        class Same(dict):
            def __init__(self, **values): super().__init__(values); self.__dict__ = self
        proxy, dots, loose, same = Proxy([1, 1]), Dots(a=1), Loose(b=2), Same(c=3)
        def probe():
            same.c = 4
            return proxy.count(1), dots.a, loose.b, loose.c, same["c"]
        """,
        (2, 1, 2, None, 4),
    ),
    "own_getstate": (
        """
        class A:
            def __init__(self): self.running, self.x = (i for i in range(2)), 1
            def __getstate__(self): return {"x": self.x}
        a = A()
        def probe(): return a.x
        """,
        1,
    ),
    "exception_with_own_constructor": (
        """
        class Crash(OSError):
            def __init__(self, x, *, y): super().__init__(f"at {x}, {y}"); self.x = x
        error = Crash(1, y=2)
        def probe(): return str(error), error.x, isinstance(error, Crash)
        """,
        ("at 1, 2", 1, True),
    ),
    "redefined_class": (
        """
        class A:
            def f(self): return 1
        old = A()
        class A:
            def f(self): return 2
        def probe(): return old.f(), A().f(), isinstance(old, A)
        """,
        (1, 2, False),
    ),
    "method_added_in_a_later_cell": (
        """
        import types
        class A: pass
        def f(self): return K
        A.f, a, K = f, A(), 3
        a.g = types.MethodType(lambda self: self.f() + 1, a)
        def probe(): return a.f(), a.g(), f(None)
        """,
        (3, 4, 3),
    ),
    "array_subclass": (
        """
        class Tagged(np.ndarray):
            def __array_finalize__(self, other): self.tag = getattr(other, "tag", None)
        a = np.arange(3).view(Tagged); a.tag = "t"
        def probe(): return a.tolist(), a.tag
        """,
        ([0, 1, 2], "t"),
    ),
}


@pytest.mark.parametrize("case", CELLS)
def test_a_class_behaves_in_the_worker_as_it_does_in_the_notebook(nb, case):
    cell, expected = CELLS[case]
    nb.cell(cell)
    before = nb.cell("fingerprint(probe)")
    for _ in range(2):  # The second time, the classes are already there.
        nb.send("probe")
        assert nb.worker("probe()") == expected
    assert nb.cell("fingerprint(probe)") == before
    assert nb.cell("pack(probe, 'probe').open()()") == expected
    assert nb.cell("probe()") == expected


def test_dataclass_markers_arrive_as_the_workers_own(nb):
    frames = nb.cell("import dataclasses as d\nencode([d.MISSING, d.KW_ONLY], 'the request')")
    assert nb.worker(f"import dataclasses as d\ndecode({frames!r}) == [d.MISSING, d.KW_ONLY]")


def test_type_parameters_travel_where_python_has_them(nb):
    cell = "type Pair[T] = tuple[T, T]\nclass Box[T]:\n def f[U](self, x: Pair[U]) -> T: return 1\nbox = Box[int]()"
    older = "class Box:\n def f(self, x): return 1\nbox = Box()"
    nb.cell(cell if nb.cell("sys.version_info >= (3, 12)") else older)
    nb.send("box")
    assert nb.worker("box.f(0)") == 1


def test_an_instance_that_comes_back_is_of_the_notebooks_own_untouched_class(nb):
    nb.cell("K = 1\nclass A:\n    def f(self): return K\nmethod = A.f")
    nb.send("A")
    frames = nb.worker("A.f = lambda self: -1; A.extra = 1\nencode([A()], 'the result')")
    nb.cell(f"[a] = decode({frames!r}); K = 2")
    assert nb.cell("type(a) is A, A.f is method, hasattr(A, 'extra'), a.f()") == (True, True, False, 2)


def test_an_exception_from_the_worker_is_caught_by_the_notebooks_class(nb):
    nb.cell("class Crash(Exception):\n    def __init__(self, x, y): super().__init__(f'{x}/{y}'); self.x = x")
    nb.send("Crash")
    frames = nb.worker("encode(Crash(1, 2), 'the exception')")
    assert nb.cell(f"error = decode({frames!r})\ntype(error) is Crash, str(error), error.x") == (True, "1/2", 1)


def test_a_class_that_is_sent_again_is_the_same_class_brought_up_to_date(nb):
    nb.cell("K = 1\nclass A:\n    gone = 1\n    def f(self): return K")
    nb.send("A")
    nb.worker("a = A()")
    nb.cell("K = 2; del A.gone")
    nb.send("A", "refill=False")
    assert nb.worker("a.f(), a.gone") == (1, 1)
    nb.send("A")
    assert nb.worker("type(a) is A, a.f(), hasattr(a, 'gone')") == (True, 2, False)

"""Lines of Python for the translator's tests, and an oracle that runs them in Python and as machine code.

Many snippets go into one class, each in a branch of `advance` of its own, since it is compiling that takes the time.
"""
# ruff: noqa: E501

import collections
import copy
import enum
import itertools
import math
import textwrap
import warnings

import numpy as np
from gymnasium import spaces

import nbrollout as nbr
from nbrollout.core.task import WorkerStats
from nbrollout.envs.compiled.interface import context
from nbrollout.envs.compiled.programs import ProgramFinder
from nbrollout.envs.compiled.redo import address_of


class Turn(enum.IntEnum):
    LEFT = 0
    RIGHT = 1


GLOBALS = {
    "np": np,
    "math": math,
    "copy": copy,
    "itertools": itertools,
    "deque": collections.deque,
    "Point": collections.namedtuple("Point", "x y"),
    "Turn": Turn,
    "MOVES": [(0, 1), (1, 0), (0, -1), (-1, 0)],
    "NAMES": {0: "up", 1: "down", 2: "left"},
    "PRICES": {"up": 1, "down": 2.5},
    "WALLS": {(1, 1), (2, 0)},
    "TABLE": np.arange(12).reshape(3, 4),
    "__name__": "__main__",
}


def random_fields(rng):
    """Small numbers, so that ties, zeros and valid indices are common, and now and then extreme ones."""

    def whole():
        return int(rng.choice([2**62, -(2**63), 2**53 + 1, 127, 300]) if rng.random() < 0.08 else rng.integers(-4, 6))

    def real():
        odd = rng.choice([0.0, -0.0, np.inf, np.nan, 1e308, 2.5, 0.285, -1.0])
        return float(odd if rng.random() < 0.2 else rng.normal(0, 3))

    return {
        **{"i": whole(), "j": whole(), "k": int(rng.integers(4)), "x": real(), "y": real(), "t": bool(rng.integers(2))},
        **{
            "n": np.int64(whole()),
            "z": np.float64(real()),
            "f": np.float32(rng.normal()),
            "w": np.bool_(rng.integers(2)),
        },
        **{"s": np.int8(rng.integers(-12, 13)), "u": np.uint8(rng.choice([0, 1, 3, 250]))},
        "m": whole() % 7 if rng.integers(2) else real(),
        "a": rng.normal(size=4),
        "b": rng.normal(size=4).astype(np.float32),
        "long": rng.normal(size=(9, 20)),
        "q": rng.integers(-3, 4, 5),
        "g": rng.integers(0, 3, (3, 4)),
        "h": rng.integers(0, 130, 4).astype(np.uint8),
        "seen": rng.random(4) < 0.5,
        "items": rng.integers(0, 4, rng.integers(1, 6)).tolist(),
        "body": [tuple(each) for each in rng.integers(0, 3, (rng.integers(1, 4), 2)).tolist()],
        "rows": rng.integers(0, 3, (3, 3)).tolist(),
    }


class Base(nbr.CompiledEnv):
    observation_space = spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def start(self, rng):
        pass

    def observe(self, out):
        pass


def env_class(snippets):
    """A snippet is statements and then an expression. Its names are the fields, and `$` stands for `self.`."""
    lines = ["class Generated(Base):", "    def advance(self, action, rng):"]
    for number in range(len(snippets)):
        lines += [f"        if action == {number}:", f"            self.result{number} = self.case{number}(rng)"]
    lines.append("        return 0.0, False")
    for number, snippet in enumerate(snippets):
        *statements, expression = snippet.replace("$", "self.").replace("; ", "\n").split("\n")
        body = "\n".join([*statements, f"return {expression}"])
        lines += [f"    def case{number}(self, rng):", textwrap.indent(body, " " * 8)]
    namespace = GLOBALS | {"Base": Base}
    exec("\n".join(lines), namespace)
    namespace["Generated"].action_space = spaces.Discrete(len(snippets))
    return namespace["Generated"]


def are_identical(ours, theirs):
    if type(ours) is not type(theirs):
        return False
    if isinstance(ours, np.ndarray):
        return ours.dtype == theirs.dtype and np.array_equal(ours, theirs, equal_nan=ours.dtype.kind == "f")
    if isinstance(ours, list | tuple | collections.deque):
        return len(ours) == len(theirs) and all(map(are_identical, ours, theirs))
    return ours == theirs or (ours != ours and theirs != theirs)


def compare(snippets, trials, seed=0):
    """Returns what differed, and how often machine code ran each snippet to its end. Nothing is redone in Python."""
    rng = np.random.default_rng(seed)
    cls = env_class(snippets)
    envs = []
    for trial in range(trials):
        env = cls()
        env.reset(seed=trial)
        vars(env).update(random_fields(rng))
        envs.append(env)
    program = ProgramFinder(WorkerStats()).find(envs)
    faults = {}
    finished = dict.fromkeys(snippets, 0)
    for original in envs:
        for number, snippet in enumerate(snippets):
            ours, theirs = copy.copy(original), copy.copy(original)
            vars(theirs).update(
                {
                    field.name: copy.deepcopy(getattr(original, field.name, None))
                    for field in program.storage.changed
                    if hasattr(original, field.name)
                }
            )
            ours.np_random, theirs.np_random = (np.random.default_rng(original.np_random_seed) for _ in range(2))
            record = np.frombuffer(
                program.storage.encode(ours, address_of(ours.np_random), program.claims()), np.int64
            ).copy()
            arrays = context(), record, np.array(number), np.zeros(2), np.zeros(1)
            if program.move(*[array.ctypes.data for array in arrays]) > 0:
                continue
            finished[snippet] += 1
            program.storage.write(record, ours, in_place=False)
            try:
                with warnings.catch_warnings(action="ignore"):
                    theirs.step(number)
            except Exception as error:
                faults[snippet] = f"Python raised {error!r}, and compiled code didn't"
                continue
            for name, value in vars(theirs).items():
                if name == "_np_random":
                    if ours.np_random.bit_generator.state != value.bit_generator.state:
                        faults[snippet] = "The generators' states differ"
                elif not are_identical(getattr(ours, name), value):
                    faults[snippet] = f"{name} is {getattr(ours, name)!r}, and in Python {value!r}"
    return faults, finished


NUMBERS = """
$i + $j, $i - $n, $s * $s, $u + 1, $f * $x, $f * $z, $t + $t, $w + $w, $m * 2
$i // $j, $i % $j
$x // $y, $x % $y, divmod($x, 2)
$i / $j, $s / 3, $m / 4
$i ** $k, (-1) ** abs($i), $s ** 2
$x ** 2, abs($y) ** 0.5, $f ** 2, 2.0 ** $j, pow($z, 3)
v = $i; v **= 2; v -= $j; v
$i << $k, $i >> $k, $i & $j, $i | 4, $i ^ $n, ~$i, ~$u, ~$w, $t & $w
$i < $x, $f == 0.5, $f > $y, $u >= $s, 0 <= $i < $j, $m != $i, not $x
round($x), round($x, 2), round($z, 2), round($f, 1), round($i), round($z), np.round($x, 1)
int($x), float($i), bool($y), abs($i), abs($s), -$x, +$t, math.floor($x), math.ceil($m)
min($i, $x), max($x, $y), max(0, $n), min($i, $j, $k), max($q), max($body, key=lambda p: p[1])
math.sqrt($x), math.log($x), math.log(8, 2 + $k)
math.sin($x), math.cos($x), math.tan($x), math.exp($y), math.tanh($x), math.atan2($x, $y), math.pow($x, 2)
math.hypot($x, $y), math.dist($body[0], (1, 2.5)), math.radians($x), math.degrees($x), math.isnan($x), math.isinf($y)
np.sin($x), np.exp($y), np.tanh($f), np.cos($f), np.arctan2($x, $y), np.log1p(abs($x)), np.hypot($i, $x)
np.sqrt($k), np.abs($i), np.sign($x), np.sign($i), np.floor($x), np.square($s), np.maximum($i, $x), np.isnan($x)
np.clip($x, -1, 1), np.clip($i, 0, 3), np.clip($f, 0.0, None), np.clip($s, -1, 1.5), np.power($x, 3)
np.int8($i), np.float32($x), np.bool_($j), np.float64($i), $n.item(), float("inf")
$i and $x, $t or $j, $x if $t else $i, $t is True, $w is True, isinstance($m, int), isinstance($z, float)
sum([$x, $y, 0.1, 0.7]), sum([$i, $j], 3), sum($a), sum($seen), sum(v * 0.1 for v in $items)
$k == Turn.RIGHT, MOVES[Turn.LEFT], Turn.RIGHT.value
""".strip().split("\n")

CONTAINERS = [
    *"""
MOVES[$i], MOVES[$k][1], (3, 4.5, 6)[$j], len(MOVES), ($i, $j) in WALLS, $i in (1, 2), $j not in {1, 3}, $i in range(3)
NAMES[$i], NAMES.get($j), PRICES.get(NAMES.get($k, "up"), 0), NAMES.get($i) == "up", {0: (1, 2), 1: (3, 4)}[$k]
[key for key in NAMES], [pair for pair in PRICES.items()], list(NAMES.values()), $i in NAMES
$items[$i], $items[$i:$j], $items[::-1], $items[$k::2], $items + [7], [0] * $k, $items == [1], $items < [2, 1]
$items.append($j); $items.insert($i, 9); $items.pop(), $items.pop(0), len($items)
$items.remove($k); $items.extend([1, 2]); $items.reverse(); $items.index(1), $items.count(2)
$items[$k] = $j; $items[1:3] = [7]; $items += [1]; $items.sort(reverse=$t); del $items[0]; $items.copy()
old = $items; $items = $items + [1]; old.append(5); old, len($items)
head = ($body[0][0] + 1, $body[0][1]); hit = head in $body[1:]; $body.insert(0, head); $body.pop(); hit
$rows[$k][1] = 5; [list(column) for column in zip(*$rows)], [row[::-1] for row in $rows]
$rows = [[0] * 3 for _ in range(3)]; $rows[1][$k] = 1; $rows[0][:]
all(v > 0 for v in $items), any(all(v == 1 for v in row) for row in $rows), next((v for v in $items if v > 2), -1)
[(r, c) for r in range(3) for c in range(4) if $g[r, c] == 0], [n * v for n, v in enumerate($items, 1)]
list(zip($items, $q)), list(reversed($items)), list(range($i % 9, $j % 9, -2)), list(map(abs, $q)), tuple($q), tuple($items)
sorted($items), sorted($body, key=lambda p: -p[0]), sorted($body, reverse=True), min($items, default=0)
d = deque($items); d.appendleft(4); d.append(5); d.popleft(), d.pop(), d[0], d
cells = set($body); cells.add((9, 9)); cells.discard((0, 0)); (1, 1) in cells, len(cells), sorted(cells), cells
"abc"[$i], len(NAMES[$k % 3]), [c == "o" for c in NAMES[$k % 3]], "w" in NAMES[$k % 3], list("ab")
p = Point($i, y=$j); x, y = p; p.x + y, p == ($i, 1), p
(r, c), v = $body[0], $x; $g[tuple($q[:2])], tuple($q[:2]) == (r, c), copy.copy($items)
""".strip().split("\n"),
    "if $t:\n    v = 1\nv",
    "v = None\nfor item in $items:\n    if item == 2:\n        v = (item, $x)\n        break\nelse:\n    $i = 0\nv",
    "v = 0\nwhile (step := $k) > 0:\n    $k -= 1\n    if step == 2:\n        continue\n    v += step / 2\nv",
    "for item in $items:\n    if item == 1:\n        $items.remove(item)\n0",
    "def twice(v):\n    return 2 * v + offset\noffset = $j\nassert $i != 2, f'not {$i}'\ntwice($i), twice($x)",
    "def evens():\n    for v in $items:\n        if v % 2 == 0:\n            yield v\nlist(evens())",
]

ARRAYS = """
old = $a; $a = $a + 1; old[0] = 7; old.copy(), $a - old
other = $a * 2; $a, other = other, $a; $a[0] = 1; other
$q[1:] += $q[:-1]; $a[:] = $a[::-1]; $g[0], $g[1] = $g[1], $g[0]; 0
$q[$i], $g[$k, $j], $g[$k][1], $g.flat[$i], $g.flat[-1], $g[$i:$j, ::-1].copy(), $g[..., 0].copy(), TABLE[$k, 1]
$h[0] = $i; $q[1] = $x; $b[2] = $x; $seen[0] = $j; $g.flat[$j] = 5; 0
$h += 100; $h[1] -= 1; $h // 2
$q += $k; $q //= 2; $a *= $q[:4]; $b += $a; $b **= 2; 0
$g + $a, $b * $x, $b * $z
$q / 2, $q % 3, $g == 1, ~$seen, $seen & ($a > 0)
-$a, abs($q), $q * $m, $a + [1, 2, 3, 4]
np.exp($a), np.sin($b), np.tanh($long[0]), np.sqrt(abs($a))
abs($a) ** 0.5, abs($a) ** 1.7, $q ** 3, np.minimum($q, 1)
$a.sum(), $b.sum(), $long.sum(), $long[:, 1].sum(), $long[2, ::-1].sum(), $long.sum(axis=1), $h.sum(), $seen.sum()
$g.sum(axis=0), $long[:5].sum(0), $long.mean(), $b.mean(), $g.mean(axis=1), np.sum($items), $g.T.sum(), np.cumsum($b)
$g.max(), $g.min(axis=0), $a.argmax(), np.argmin($g), np.max($items), $g.any(), ($g > 0).all(axis=1), np.count_nonzero($g)
np.dot($a, $a), $long[0] @ $long[1], $b.dot($b), $q @ $q, np.linalg.norm($long[3]), np.linalg.norm($q), np.linalg.norm($b, 1)
np.array([$i, $j]), np.array([$x, $m]), np.array([$m, 1]), np.array($rows), np.array($body, dtype=np.float32), np.array([$a, $b])
np.zeros((2, $k), dtype=int), np.ones(2, "float32"), np.full(2, $i), np.zeros_like($h), np.arange($k), np.eye(2), $a.astype(int)
$a[$seen], $g[$g > 0], $q[[0, $i]], $g[[0, 1], [1, $k]], $g[$q[:2]], $g[np.where($g == 1)]
$a[$seen] = 0; $g[$g == 2] += 1; $q[[0, 0, $k]] = [1, 2, 3]; $g[:, 0] = [$i, 1, $x]; $h.fill(3); 0
np.where($a > 0, $a, 0), np.where($seen, 1, $m), np.argwhere($g == 0), np.flatnonzero($q), np.nonzero($q)[0].copy()
$g = np.rot90($g, $i); $g[0, 0] = 9; $g.ravel()[1], $g.flatten(), np.flip($g).copy(), np.fliplr($g).copy()
view = $g.reshape(-1, 6); view[1, 0] = 7; $g.ravel()[0] = 8; view.shape, $g.size, $g.ndim, np.diag($g).sum(), np.trace($g)
np.concatenate([$a, $q]), np.concatenate(($b, [$x])), np.append($q, $x)
np.roll($q, $i), np.roll($g, 1, axis=1), np.roll($g, 2)
np.sort($q), np.argsort($a), np.argsort($q, kind="stable")
$q.tolist(), $g.tolist(), np.unravel_index($k + 3, $g.shape)
np.argsort($q[:3])
np.pad([v for v in $q if v > 1], (0, $k)), np.pad($b, 1, constant_values=$j), np.delete($q, $i), np.delete($items, 0)
np.hstack(($a, $i, $items)), np.hstack([$q, $b]), np.stack([$g, $g + 1]), list(itertools.product($items, range($k)))
np.std($a), $long.std(ddof=1), np.var($q), $g.var(), $b.std(), $long.astype(np.float32).std(), np.std([$x, $i, 2])
np.clip($a, -1, 1), $q.clip(0, 2), np.round($a, 2), np.array_equal($q[:2], [1, 1]), 2 in $q, [row.sum() for row in $g]
""".strip().split("\n")

DRAWS = """
rng.random(), rng.uniform($x, 4), rng.normal(1, $y), rng.standard_normal(), rng.random(3), rng.uniform(-1, 1, size=(2, 2))
rng.integers(5), rng.integers($i, 7), rng.integers(0, 3, size=4), rng.integers(1, 6, endpoint=True), rng.integers(2**40)
rng.poisson($k), rng.poisson(30.5), rng.binomial(100, 0.3), rng.exponential(2), rng.geometric(0.2), rng.poisson([1, 9])
rng.gamma(2, 3), rng.beta(1, 2), rng.lognormal(0, 0.5), rng.uniform($a, $a + 1), rng.normal($a, 0.1), rng.integers([2, 9])
rng.choice(4), rng.choice([2, 4], p=[0.9, 0.1]), rng.choice($a), rng.choice($body), rng.choice(3, p=(0.2, 0.3, 0.5))
rng.choice(9, size=2), rng.choice(9, $k, replace=False), rng.choice($q, 2, replace=False), rng.choice(9, replace=False)
rng.shuffle($items); rng.shuffle($q); rng.shuffle($g); rng.permutation(5), rng.permutation($a), $np_random.random()
""".strip().split("\n")

REFUSED_BY_PYTHON = """
math.sqrt(-1 - $k)
$h[0] = 256 + $k; 0
$a.flat[4 + $k]
$a[:] = $q; 0
$a[$q > 0]
$u + 300
$q += 0.5; 0
$items[$x]
x, y = $q; 0
1 / ($k - $k)
NAMES[7 + $k]
max([v for v in $items if v > 9])
bool($a > 0)
rng.integers(0 * $k)
rng.choice(2, p=[0.5, 0.6])
[1] in WALLS
$w - $w
$never + 1; $never = 1; 0
""".strip().split("\n")


def generated_snippet(rng):
    """A few random statements over numbers of every type and views of arrays."""

    def pick(text):
        options = text.split("|")
        return options[rng.integers(len(options))]

    def number(depth):
        if depth == 0:
            return pick("$i|$j|$k|$x|$y|$t|$n|$z|$f|$w|$s|$u|$m|v|2|-3|0.5|$q[$k]|$a[-1]|$h[1]|$items[0]")
        a, b, c = (number(depth - 1) for _ in range(3))
        binary = f"({a} {pick('+|-|*|/|%|<|==|>=|and|or|+|-|*')} {b})"
        return pick(
            f"{binary}|{binary}|{binary}|{binary}|({a} if {b} else {c})|min({a}, {b})|abs({a})|int({a})|(-{a})"
            f"|round({a}, 1)|(int({a}) // {pick('$j|$s|3')})|({a} ** 2)|{array()}.sum()|np.maximum({a}, {b})"
        )

    def array():
        return pick("$a|$b|$h|row|$q[1:]|$q[:-1]|$a[::-1]|$g[1]|$seen")

    def statement():
        return pick(
            f"v = {number(2)}|v {pick('+=|*=|-=')} {number(1)}|{array()}[$k] = {number(1)}|row = {array()}"
            f"|{array()}[:] = {array()}|{array()}[:] {pick('+=|*=')} {array()}|$a = $a * {pick('$x|2|row')}"
            f"|$m = {number(1)}|$items.append({number(0)})"
        )

    lines = ["v = $i", "row = $a"]
    for _ in range(3):
        head = pick(f"||if {number(1)}:|for _ in range($k):")
        lines += [head, "    " + statement()] if head else [statement()]
    return "\n".join([*lines, f"v, {number(2)}, row.copy()"])

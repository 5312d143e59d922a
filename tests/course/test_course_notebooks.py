"""Each notebook from top to bottom in a real kernel, and then the code in its questions.

The folder is one that `nbrollout lab` filled. Each exercise has the right answer that is least like the solution.
At the end, every cell runs once more, in a shuffled order and with less training.
"""

import json
import os
import random
import re
import statistics
import symtable
import sys
import textwrap
from dataclasses import dataclass

import pytest
from course_answers import right_answers, with_answer
from course_files import NOTEBOOKS, ROOT, cells

import nbrollout as nbr
from nbrollout.cli import main

nbclient = pytest.importorskip("nbclient")
nbformat = pytest.importorskip("nbformat")

# What the tests' own surroundings hide from a notebook.
UNSET = ("PYTEST_CURRENT_TEST", "SDL_VIDEODRIVER", "SDL_AUDIODRIVER", "TF_CPP_MIN_LOG_LEVEL", "MPLBACKEND")
# Keras 3.13 and TensorFlow 2.20 print these whatever their settings.
UNSTOPPABLE = r"`np\.object`|Compiled cluster using XLA|before absl::InitializeLog"
SMALL_HUB = {"NBROLLOUT_MAX_WORKERS": "1", "CPU_LIMIT": "1", "MEM_LIMIT": "2G"}
ONE_CPU = "import os\nif hasattr(os, 'sched_setaffinity'): os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])"


LESS = {r"\b\d+_\d00\b": "2048", "seeds=8": "seeds=1", r"\(500,": "(20,", "games=200": "games=4"}
LESS |= {r"range\(12\)": "range(4)", "seconds=5": "seconds=1", "total_steps=4000": "total_steps=600"}


def once_more(notebook):
    """Each of the notebook's own cells, in an order that differs from one notebook to the next."""
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code" and not cell.id.startswith("try-")]
    random.Random(len(sources)).shuffle(sources)
    for usual, less in LESS.items():
        sources = [re.sub(usual, less, source) for source in sources]
    return [nbformat.v4.new_code_cell(source, id=f"again-{at}") for at, source in enumerate(sources)]


def slow(test):
    return pytest.mark.slow(pytest.mark.timeout(900)(test))


@dataclass
class Ran:
    outputs: dict
    facts: dict

    def shown(self, cell, kind="text/plain"):
        return "".join(each.get("data", {}).get(kind, "") for each in self.outputs[cell])

    def printed(self, cell, stream="stdout"):
        return "".join(each.text for each in self.outputs[cell] if each.get("name") == stream)

    @property
    def pictures(self):
        return [cell for cell in self.outputs if self.shown(cell, "image/png")]

    @property
    def complaints(self):
        text = "".join(self.printed(cell, "stderr") + self.printed(cell) for cell in self.outputs)
        found = re.findall(r".*(?:Warning|WARNING|\berror:|\b[IWE]0000).*", text)
        return [line for line in found if not re.search(UNSTOPPABLE, line)]


@pytest.fixture
def run(tmp_path):
    def run(number, facts, *, env=None, before="", after_cell=None, undo=""):
        assert main(["lab", str(tmp_path), "--copy-only"]) == 0
        notebook = nbformat.read(tmp_path / NOTEBOOKS[number - 1].name, 4)
        for cell in list(notebook.cells):
            if "exercise" in cell.metadata.get("tags", ()):
                name = cell.id.removeprefix("exercise-").replace("-", "_")
                cell.source = with_answer(cell.source, right_answers(name)[0])
            for at, code in enumerate(re.findall(r"```python\n(.*?)```", cell.source, re.DOTALL)):
                tags = {"tags": ["raises-exception"] * ('"speed", None' in code)}
                notebook.cells.append(nbformat.v4.new_code_cell(textwrap.dedent(code), id=f"try-{at}", metadata=tags))
        again = once_more(notebook)
        for name, source in (after_cell or {}).items():
            at = [cell.id for cell in notebook.cells].index(name)
            notebook.cells.insert(at + 1, nbformat.v4.new_code_cell(source))
        notebook.cells.insert(0, nbformat.v4.new_code_cell(before))
        report = f"import json\nprint(json.dumps(dict({facts}), default=lambda value: value.tolist()))"
        notebook.cells.append(nbformat.v4.new_code_cell(report, id="report"))
        first_time = [cell for cell in notebook.cells if cell.cell_type == "code"]
        notebook.cells += [nbformat.v4.new_code_cell(undo), *again]
        environ = {name: value for name, value in os.environ.items() if name not in UNSET}
        path = os.pathsep.join([str(ROOT / "tests" / "course"), *filter(None, [environ.get("PYTHONPATH")])])
        environ |= {"IPYTHONDIR": str(tmp_path / "ipython"), "PYTHONPATH": path, **(env or {})}
        nbclient.NotebookClient(notebook, timeout=600, startup_timeout=120).execute(cwd=str(tmp_path), env=environ)
        outputs = {cell.id: cell.outputs for cell in first_time}
        return Ran(outputs, json.loads(Ran(outputs, {}).printed("report")))

    return run


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_is_valid_bare_and_links_to_what_exists(path):
    notebook = json.loads(path.read_text("utf-8"))
    nbformat.validate(notebook)
    assert notebook["metadata"]["kernelspec"]["name"] == "python3"
    for cell in cells(path):
        assert not cell.get("outputs") and cell.get("execution_count") is None
        if cell["cell_type"] == "markdown":
            assert all((path.parent / link).is_file() for link in re.findall(r"\]\((.+?)\)", cell["source"]))


def global_names(table):
    """The global names that a cell binds, and those that it or a function in it reads."""
    symbols = [each for each in table.get_symbols() if each.is_global()]
    bound = {each.get_name() for each in symbols if each.is_assigned()}
    read = {each.get_name() for each in symbols if each.is_referenced()}
    return bound, read.union(*[global_names(child)[1] for child in table.get_children()])


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_no_cell_rebinds_a_name_that_one_cell_takes_from_another(path):
    """Otherwise running that cell again would take a pool or a trained agent away from the cells after it."""
    sources = [cell["source"] for cell in cells(path) if cell["cell_type"] == "code"]
    names = [global_names(symtable.symtable(source, "cell", "exec")) for source in sources]
    shared = {name for bound, read in names for name in read - bound}
    assert [name for name in shared if sum(name in bound for bound, _ in names) > 1] == []


def test_every_notebook_has_a_run_below():
    runs = [name for name in globals() if re.match(r"test_\d_", name)]
    assert [name[5] for name in runs] == [path.name[1] for path in NOTEBOOKS]


@slow
def test_1_the_agent_learns_to_balance_and_is_replayed_and_saved(run, tmp_path):
    ran = run(1, "before=before.returns.mean(), after=after.returns.mean(), lengths=pool.get_attr('length')")
    with nbr.RolloutPool("CartPole-v1", nbr.load_policy(tmp_path / "agent.zip"), backend="inline") as pool:
        assert pool.episodes(30, seed=1).returns.mean() == ran.facts["after"]
    assert set(ran.facts["lengths"]) == {1.5} and "30 episodes" in ran.shown("try-0", "text/html")
    assert ran.facts["before"] < 50 and ran.facts["after"] > 400
    assert "CartPole-v1" in ran.shown("pool", "text/html")
    assert "turning" in ran.shown("replay", "text/html") and "<img" in ran.shown("watch", "text/html")
    assert ran.pictures == ["after"] and not ran.complaints


@slow
@pytest.mark.skipif(sys.platform != "linux", reason="Elsewhere, a fork crashes or doesn't exist.")
def test_2_fork_hangs_and_spawn_fails_on_one_cpu_and_nothing_is_left(run):
    ran = run(
        2,
        "left=left, same=in_workers == [count_right_pushes(seed) for seed in range(4)], engines=list(rates)",
        env=SMALL_HUB,
        before=ONE_CPU,
        after_cell={"spawn": "left = [child.cmdline() for child in psutil.Process().children(recursive=True)]"},
    )
    assert "finished" in ran.shown("fork-plain")
    assert "HUNG" in ran.shown("fork") and "tensorflow" in ran.shown("fork")
    assert "FAILED" in ran.shown("spawn") and "count_right_pushes" in ran.shown("spawn")
    assert "Error" in ran.printed("by-value")
    assert ran.facts == {"left": [], "same": True, "engines": ["tensorflow", "litert"]}
    assert ran.pictures == ["engines"]


@slow
def test_3_the_rover_finds_the_spring(run):
    ends = "np.array([episode.observations[-1] for episode in after])"
    facts = f"before=before.returns.mean(), real=true_returns.mean(), misses=np.hypot(*({ends} - 0.6).T)"
    undo = "pool.set_attr('speed', 0.15)"  # As the notebook says to.
    ran = run(3, f"{facts}, slower=after.returns.mean() - slow.returns.mean()", env=SMALL_HUB, undo=undo)
    assert ran.facts["slower"] > 4
    assert re.match(r"(?s)env 0 \(worker 0\).*self.speed \* action", ran.outputs["try-1"][-1].evalue)
    assert ran.facts["before"] < 10 and ran.facts["real"] > 20
    assert sum(miss < 0.3 for miss in ran.facts["misses"]) >= 20
    assert "data:image/gif" in ran.shown("replay", "text/html")
    assert ran.pictures == ["map", "paths"] and not ran.complaints


@slow
def test_4_cem_stalls_on_the_ridge_and_both_swing_the_acrobot_up(run):
    facts = "cem=ridge(stalled), cma=ridge(strategy.mean), returns=[each.mean() for each in held_out.values()]"
    facts += ", tried=[(each[1][-1].std(0).mean(), np.mean(each[2][1:])) for each in tried.values()]"
    ran = run(4, f"{facts}, marks=labkit.marks(), tensorflow='tensorflow' in __import__('sys').modules")
    assert ran.facts["cem"] < -10 and ran.facts["cma"] > -0.1
    assert min(ran.facts["returns"]) > -120
    assert list(ran.facts["marks"].values()) == ["correct"] * 3 and not ran.facts["tensorflow"]
    few, usual, many = ran.facts["tried"]
    assert few[0] < 0.01 < usual[0] < many[0] / 2 and many[1] < usual[1] - 15
    assert ran.shown("fresh").count("8 runs") == 2
    assert len(ran.pictures) == 3 and not ran.complaints


@slow
def test_5_reinforce_and_ppo_learn_and_a_merged_done_flag_shows(run):
    facts = "reinforce=reinforce_returns.mean(), ppo=ppo_returns.mean(), values=estimates, marks=labkit.marks()"
    facts += ", clipped=clipped[-5:, 1].mean(), unclipped=unclipped[-5:, 1].mean()"
    facts += ", value=np.median(episode.extras['values'])"
    ran = run(5, facts, env=SMALL_HUB, after_cell={"ppo": "reinforce(1)"})
    assert ran.facts["clipped"] > max(150, 1.5 * ran.facts["unclipped"])
    assert ran.facts["reinforce"] > 120 and ran.facts["ppo"] > 400
    assert ran.facts["values"] == pytest.approx({"terminated only": 50, "either flag": 1 / (1 - 0.98 * 0.95)}, abs=0.2)
    assert "REINFORCE" in ran.shown("inspect", "text/html") and 3.5 < ran.facts["value"] < 5.5
    assert "agrees: True" in ran.printed("library")
    assert list(ran.facts["marks"].values()) == ["correct"] * 4
    assert len(ran.pictures) == 6 and not ran.complaints


@slow
def test_6_a_killed_worker_is_replaced_and_the_leak_is_found_under_a_cap(run):
    ran = run(
        6,
        "counts=counts, leaks=[leak_per_step(*each) for each in runs.values()], "
        "peaks=[memory.max() for _, memory in runs.values()], restarts=pool.workers[0].restarts, first=batch.first[0]",
        env=SMALL_HUB,
    )
    assert ran.facts["counts"] == [1] and "allows one worker" in ran.printed("workers")
    assert ran.facts["restarts"] == 1 and all(ran.facts["first"])
    assert "SIGKILL" in ran.printed("kill", "stderr") and "as before: True" in ran.printed("kill")
    assert "time.sleep(3600)" in ran.printed("hang")
    healthy, leaking, _ = ran.facts["leaks"]
    assert abs(healthy) < 2500 and 6000 < leaking < 14_000
    assert ran.facts["peaks"][2] < 0.85 * ran.facts["peaks"][1]
    assert "compiled: pool.compiled is True" in ran.printed("race") and "same data: True" in ran.printed("race")
    assert len(ran.pictures) == 6


@slow
def test_7_the_table_finds_the_edge_and_dqn_needs_its_copies(run):
    facts = "cliff=[exploring, greedy, never_explored], bias=bias, library=library_returns.mean(), marks=labkit.marks()"
    facts += ", values=np.asarray(dqn_policy.action_values(episode.observations))"
    ran = run(7, f"{facts}, dqn=dqn_curve[-10:, 1].mean(), stuck=stuck[-10:, 1].mean()", env=SMALL_HUB)
    assert ran.facts["cliff"][0] < -30 and ran.facts["cliff"][1:] == [-13, -13]
    assert statistics.median(abs(left - right) / left for left, right in ran.facts["values"]) < 0.05
    assert ran.facts["bias"]["one network"][-1] > 2 and abs(ran.facts["bias"]["double Q"][-1]) < 0.1
    assert ran.facts["dqn"] > max(100, 2 * ran.facts["stuck"]) and ran.facts["library"] > 200
    assert list(ran.facts["marks"].values()) == ["correct"] * 3
    assert len(ran.pictures) == 4 and not ran.complaints


PLAY = """
endings = []
for _ in range(2):
    while free := [square for square in table.squares if not square.disabled]:
        free[0].click()
    endings.append([table.status.value, "".join(square.description for square in table.squares)])
    table.again.click()
"""


@slow
def test_8_self_play_stops_losing_and_the_board_can_be_played(run):
    facts = "before=before, after=after, mirror=mirror, endings=endings, marks=labkit.marks(), chances=chances"
    facts += ", ratings=standings.ratings, curve=history['mean_return']"
    ran = run(8, facts, env=SMALL_HUB, after_cell={"play": PLAY})
    assert ran.facts["after"]["random"][2] < 0.06 and ran.facts["after"]["random"][0] > 0.75
    assert ran.facts["after"]["careful"][2] < 0.25 and ran.facts["before"]["careful"][2] > 0.6
    assert ran.facts["chances"][1][5] > 0.5 and ran.facts["chances"][2][2] > 0.5
    assert ran.facts["ratings"]["yours"] > ran.facts["ratings"]["random"] + 250
    assert abs(ran.facts["curve"][-1] - ran.facts["curve"][-2]) < 0.1
    assert abs(ran.facts["mirror"][0] - ran.facts["mirror"][2]) < 0.12
    assert [status for status, _ in ran.facts["endings"]] == ["The agent won."] * 2
    assert all(marks.count("X") - marks.count("O") in (0, 1) for _, marks in ran.facts["endings"])
    assert list(ran.facts["marks"].values()) == ["correct"] * 3
    assert len(ran.pictures) == 3 and not ran.complaints


DRIVE = """
for _ in range(3):
    seen, _ = game.reset()
    has_ended = False
    while not has_ended:
        wanted = seen[2] * seen[3] - seen[0] - 3 * seen[1]
        seen, _, terminated, truncated, _ = game.step([np.sign(wanted) * (abs(wanted) > 0.5), 0])
        has_ended = terminated or truncated
"""


@slow
def test_9_the_clone_drifts_and_dagger_and_ppo_mend_it_with_and_without_a_player(run):
    off_road = "sum(each.terminated for each in episodes)"
    drives = "[drive(clone), more, drive(mended), steady, drive(racer)]"
    facts = f"alone=alone, drivers=list(drives), off_road=[{off_road} for episodes in {drives}], marks=labkit.marks()"
    facts += ", returns=[drive(each).returns.mean() for each in (teacher, mended, racer)]"
    facts += ", shift=np.corrcoef(strangeness, mistakes)[0, 1], starts=[history[2], from_nothing[2]]"
    source = next(cell["source"] for cell in cells(NOTEBOOKS[8]) if cell["id"] == "clone")
    ran = run(9, facts, env=SMALL_HUB, after_cell={"clone": f"alone = list(drives)\n{DRIVE}\n{source}"})
    assert ran.facts["alone"] == ["teacher", "its clone"] and ran.facts["drivers"][2:] == ["you", "your clone"]
    assert min(ran.facts["off_road"][:2]) >= 15 and max(ran.facts["off_road"][2:]) <= 1
    assert ran.facts["returns"][:2] == pytest.approx([100, 100], abs=8) and ran.facts["returns"][2] > 170
    assert ran.facts["shift"] > 0.7
    assert ran.facts["starts"][0]["mean_return"] > 1.5 * ran.facts["starts"][1]["mean_return"]
    assert list(ran.facts["marks"].values()) == ["correct"] * 3 and not ran.complaints

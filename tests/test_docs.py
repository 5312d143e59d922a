import importlib.metadata
import inspect
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.kernel import Kernel
from watching import scene

import nbrollout as nbr

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_PAGES = {
    **dict.fromkeys(["guide", "data", "learning", "algorithms", "custom", "dashboard", "keeping"]),
    "experiments": "gymnasium_robotics",
    "recipes": "optuna",
    "games": "mpe2",
    "compiled": "numba",
    "watching": "numba",
    "pytorch": "onnxscript",
}
"""The pages whose code runs, each with a package that it needs."""
RECIPES_REACH = [
    "td3_return > -300",  # Random play gets about -1,200.
    "dagger_return > -150",  # A car that never arrives gets -200.
    "curious['mean_return'].max() > -200",
    "staged[-1]['width'] < 0.6 and staged[-1]['eval_return'] > 100",
    "{each.state.name for each in study.trials} == {'COMPLETE', 'PRUNED'}",
]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def text_of(name):
    return (ROOT / name).read_text(encoding="utf-8")


def code_of(name):
    blocks = re.findall(r"```python\n(.*?)```", text_of(name), re.DOTALL)
    assert blocks
    return blocks


@pytest.fixture(scope="module")
def kernel():
    """One for all the pages, because importing TensorFlow is slow."""
    with Kernel() as kernel:
        yield kernel


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_readme_s_code_runs_as_a_script(tmp_path):
    (tmp_path / "page.py").write_text("\n".join(code_of("README.md")), encoding="utf-8")
    run = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("page", RUN_PAGES)
def test_the_page_s_code_runs_as_cells(page, kernel, tmp_path):
    if package := RUN_PAGES[page]:
        pytest.importorskip(package)
    kernel.run(f"import os; os.chdir({str(tmp_path)!r})\n%reset -f")
    for block in code_of(f"docs/{page}.md"):
        kernel.run(scene.without_a_player(block) if page == "watching" else block, timeout=250)
    if page == "pytorch":
        assert kernel.value("float(history[-1]['mean_return'])") > 200  # Random play gets about 22.
    if page == "recipes":
        assert [claim for claim in RECIPES_REACH if not kernel.value(claim)] == []


# What a page's code may have in it, and a version that the requirement for it must exclude as too old.
NEEDS = {
    r"to_dataframe\(|\bpandas\.\w+\(": ("pandas", "1.5"),
    r"cma_es\(": ("cma", "3.0"),
    r"CompiledEnv|nbr\.compiled\(": ("numba", "0.59"),
    r"to_minari\(": ("minari", "0.5.3"),
    r"stable_baselines3": ("stable-baselines3", "2.0"),
    r"import torch": ("onnxruntime", "1.0"),
    r"import ray": ("ray", "2.0"),
    r"pettingzoo|\"classic/": ("pettingzoo", "1.26"),
    r"\"classic/|pettingzoo\.classic|render=True": ("pygame-ce", "2.0"),
    r"mpe2|\"mpe/": ("mpe2", "1.1"),
    r"Taxi-v4": ("gymnasium", "1.2.3"),
    r"\"ALE/": ("ale-py", "0.8"),
}


def installed_by(command):
    """The requirements that a `pip install` of the project, or of a package with extras, brings directly."""
    asked = Requirement(re.sub(r"^\.", "nbrollout", command))
    if asked.name == "nbrollout":
        listed = [each for extra in asked.extras for each in PROJECT["optional-dependencies"][extra]]
        return [found for each in listed for found in installed_by(each)]
    listed = map(Requirement, importlib.metadata.requires(asked.name) if asked.extras else ())
    brought = [each for each in listed if each.marker and any(each.marker.evaluate({"extra": e}) for e in asked.extras)]
    return [asked, *brought]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_names_extras_that_bring_all_that_its_code_needs(page):
    text = page.read_text(encoding="utf-8")
    commands = re.findall(r'pip install (?:-e )?"([^"]+)"', text)
    assert [each for each in commands if each.startswith("nbrollout")] == [], "it is installed from a clone, as '.'"
    installed = [found for each in [*PROJECT["dependencies"], *commands] for found in installed_by(each)]
    code = "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))
    for pattern, (name, too_old) in NEEDS.items():
        if re.search(pattern, code):
            assert any(each.name == name and too_old not in each.specifier for each in installed), name


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_the_reference_has_every_public_name():
    names = [*nbr.__all__, *nbr.learn.__all__, *inspect.signature(nbr.RolloutPool).parameters]
    for kind in (
        nbr.RolloutPool,
        nbr.Batch,
        nbr.Episode,
        nbr.Episodes,
        nbr.Categorical,
        nbr.FrozenPolicy,
        nbr.NumpyMLP,
        nbr.RunningNorm,
    ):
        names += [name for name in dir(kind) if not name.startswith("_") and name not in ("count", "index")]
    reference = text_of("docs/reference.md")
    assert [name for name in names if not re.search(rf"(`|## |\.){name}\b", reference)] == []


def test_troubleshooting_quotes_real_messages():
    source = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "nbrollout").rglob("*.py"))
    source = re.sub(r"[\"']\n\s+f?[\"']", "", source)
    table = text_of("docs/troubleshooting.md").partition("| with no message")[0]
    quotes = [quote for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE) for quote in cell.split("`")[1::2]]
    assert len(quotes) > 20
    assert [quote for quote in quotes if quote not in source] == []


def test_the_architecture_names_real_files():
    paths = [path.as_posix() + "/" * path.is_dir() for path in (ROOT / "nbrollout").rglob("*")]
    named = re.findall(r"(?<![\w/])[\w/]+(?:\.py\b|/(?=`))", text_of("docs/architecture.md"))
    assert len(named) > 50
    assert [name for name in named if "test" not in name and not any(path.endswith(f"/{name}") for path in paths)] == []

import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.kernel import Kernel

import nbrollout as nbr

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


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
@pytest.mark.parametrize("page", ["guide", "data", "learning", "dashboard", "keeping", "games", "compiled"])
def test_the_page_s_code_runs_as_cells(page, kernel, tmp_path):
    if package := {"games": "mpe2", "compiled": "numba"}.get(page):
        pytest.importorskip(package)
    kernel.run(f"import os; os.chdir({str(tmp_path)!r})\n%reset -f")
    for block in code_of(f"docs/{page}.md"):
        kernel.run(block, timeout=250)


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

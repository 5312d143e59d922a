import pytest
from fault_tools import BACKENDS, LEDGER_CELL, TOOLS_CELL
from support.kernel import start_trained

CLEAN_UP = """
for _name, _value in list(globals().items()):
    if isinstance(_value, nbr.RolloutPool):
        _value.close()
for _name in ("trap", "go"):
    Path(_name).unlink(missing_ok=True)
pool = _value = None
"""


@pytest.fixture(scope="session")
def _kernel():
    with start_trained() as kernel:
        kernel.run(LEDGER_CELL)
        kernel.run(TOOLS_CELL)
        yield kernel


@pytest.fixture
def notebook(_kernel):
    """A kernel that has trained a Keras model, and has `support/ledger.py` as one of its cells."""
    _kernel.run("BACKEND = 'spawn'")
    yield _kernel
    _kernel.run(CLEAN_UP)


@pytest.fixture(params=BACKENDS)
def nb(notebook, request):
    """The same, once for each backend that has processes."""
    notebook.run(f"BACKEND = {request.param!r}")
    return notebook

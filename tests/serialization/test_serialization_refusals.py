import pytest

POLICY = "\ndef act(x): return thing\ndef policy(x): return act(x)"


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("thing = (i for i in range(3))", "a running generator"),
        ("thing = open('refused.log', 'w')", "a file open for writing ('refused.log')"),
        ("import ipywidgets\nthing = ipywidgets.FloatSlider()", "a widget (FloatSlider). Copy its `.value`"),
        ("class Pool: _nbrollout_stays = True\nthing = Pool()", "a Pool, which stays in the notebook"),
        ("import concurrent.futures as f\nthing = f.ThreadPoolExecutor()", "a ThreadPoolExecutor, which stays"),
        ("import threading\nthing = threading.Thread()", "a Thread, which belongs to this process"),
        ("import sqlite3\nthing = sqlite3.connect(':memory:')", "this Connection can't be copied"),
        ("import __main__ as thing", "the notebook's whole namespace"),
        ("thing = globals()", "the notebook's whole namespace"),
        ("thing = get_ipython()", "stays in the notebook"),
        ("from tqdm.auto import tqdm\nthing = tqdm(total=3)", "a progress bar"),
        ("import tempfile\nthing = tempfile.TemporaryFile()", "a file open for writing"),
        ("import gzip\nthing = gzip.open('refused.gz', 'wb')", "a file open for writing"),
    ],
)
def test_what_cannot_travel_is_refused_with_the_path_to_it(nb, cell, words):
    nb.cell(cell + POLICY)
    text = nb.refusal("policy")
    assert text.startswith("Can't send policy → act → thing")
    assert words in text
    assert nb.cell("fingerprint(policy) == fingerprint(policy)")


@pytest.mark.parametrize(
    ("cell", "path"),
    [
        ("class A:\n def act(self): return bad\npolicy = A()", "policy → A → act → bad"),
        ("class A: pass\npolicy = A(); policy.logs = [1, {'train': bad}]", "policy → logs[1] → train"),
        ("def make(logger): return lambda: logger\npolicy = make(bad)", "policy → logger"),
        ("def act(): return bad\npolicy = act", "policy → act → bad"),
        ("policy = functools.partial(print, file=bad)", "policy → file"),
        ("def policy(x, log=bad): pass", "policy → log"),
        ("class A:\n def act(self): pass\na = A(); a.log = bad; policy = a.act", "policy → log"),
    ],
)
def test_the_path_is_made_of_the_users_own_names(nb, cell, path):
    nb.cell(f"bad = (i for i in range(3))\n{cell}")
    assert nb.refusal("policy").startswith(f"Can't send {path}: ")


def test_sending_changes_no_file_generator_or_object(nb):
    nb.cell("""
        import random
        log = open("kept.log", "w"); log.write("first\\n"); log.flush()
        reader, running, rng = open("kept.log"), (i for i in range(3)), np.random.default_rng(0)
        space = gym.spaces.Discrete(3)
        def states(): return pickle.dumps((rng, np.random.get_state(), random.getstate(), sorted(vars(space).items())))
        policy = lambda: (reader, rng, space, np.random.rand, random.random)
        before = states()
    """)
    assert "open for writing" in nb.refusal("log")
    assert "generator" in nb.refusal("running")
    nb.send("policy")
    nb.cell("fingerprint(policy)")
    nb.cell("copies = pack(policy, 'policy').open(RngRegistry(np.random.SeedSequence(1)))(); copies[1].random()\nNone")
    assert nb.cell("states() == before, next(running), reader.read()") == (True, 0, "first\n")
    assert (nb.folder / "kept.log").read_text() == "first\n"


def test_a_copy_of_a_temporary_folder_never_deletes_it(nb):
    nb.cell("import tempfile, os\nfolder = tempfile.TemporaryDirectory()\ndef policy(): return folder.name")
    nb.send("policy")
    assert nb.worker("policy()") == nb.cell("folder.name")
    nb.worker("del policy; import gc; gc.collect()")
    assert nb.cell("os.path.isdir(folder.name)")


@pytest.mark.slow
def test_a_large_global_is_named_in_one_warning(nb):
    texts = nb.cell("""
        import warnings
        table, small = np.zeros(101 * 10**6, "uint8"), np.zeros(10**6)
        def act(): return table[0] + small[0]
        def policy(): return act()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            pack(policy, "policy"); pack(policy, "policy"); pack(small, "small"); encode([table, lambda: 1], "result")
        [(each.category.__name__, str(each.message)) for each in caught]
    """)
    [(category, text)] = texts
    assert category == "WorkerWarning"
    assert text.startswith("policy → act → table takes 96 MiB")

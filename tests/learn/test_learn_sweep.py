"""`sweep`, against the serial calls."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
from support.kernel import IMPORTS, Kernel
from support.waiting import until

import nbrollout as nbr
from nbrollout.learn import compare, sweep
from nbrollout.learn.sweeping import folder as sweep_folder

SAMPLE = Path(__file__).parents[1] / "keep" / "samples" / "sweep_1.zip"


def train(seed, population=4, init_std=1.0, log=None):
    if log is not None:
        with open(log, "a") as file:
            print(os.getpid(), file=file)
    with nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2], seed), seed=seed, backend="inline") as pool:
        settings = {"population": population, "init_std": init_std, "max_steps": 30, "eval_every": 2}
        return nbr.learn.cem(pool, generations=3, episodes=1, eval_episodes=1, progress=False, **settings)


def returns(histories):
    return {label: [each["mean_return"].tolist() for each in runs] for label, runs in histories.items()}


@pytest.mark.slow
def test_the_results_are_those_of_the_serial_calls(tmp_path):
    result = sweep(train, seeds=[3, 1], population=np.array([4, 6]), init_std=(0.1, 2), log=tmp_path / "log")
    choices = {f"population={size}, init_std={std}": (size, std) for size in (4, 6) for std in (0.1, 2)}
    serial = {label: [train(seed, *choice) for seed in (3, 1)] for label, choice in choices.items()}
    assert list(returns(result.histories).items()) == list(returns(serial).items())
    assert repr(result) == repr(compare(serial)) and result._repr_html_() == compare(serial)._repr_html_()
    best = max(serial, key=lambda label: sum(each[-1]["mean_return"] for each in serial[label]))
    assert result.best == dict(zip(("population", "init_std"), choices[best]), log=tmp_path / "log")
    table = result.to_dataframe()
    assert table[["population", "seed"]].values.tolist()[:3] == [[4, 1], [4, 3], [4, 1]]
    assert table["eval_return"][0] == serial["population=4, init_std=0.1"][1][1]["eval_return"]
    assert str(os.getpid()) not in (tmp_path / "log").read_text().split()


def test_a_folder_keeps_runs_for_more_seeds_and_settings_and_refuses_another_train(tmp_path):
    options = {"folder": tmp_path / "kept é", "log": str(tmp_path / "log"), "backend": "inline"}
    first = sweep(train, seeds=1, population=[4, 6], **options)
    second = sweep(train, seeds=2, population=[6, np.int64(4), 5], **options)
    assert len((tmp_path / "log").read_text().split()) == 6
    kept, made = second.histories["population=4"][0], first.histories["population=4"][0]
    assert (list(kept), kept.ending, kept.unit) == (list(made), made.ending, made.unit)
    np.testing.assert_equal(kept.best._saved.actor.weights, made.best._saved.actor.weights)
    with pytest.raises(ValueError, match=r"from another experiment:\n  - train has other code"):
        sweep(lambda seed, population, log: train(seed), population=[4], **options)


def test_a_stored_run_opens(tmp_path):
    history = sweep_folder.FORMAT.read(shutil.copy(SAMPLE, tmp_path), sweep_folder.history_in)
    assert (history.name, history.ending, history["generations"].tolist()) == ("cem", "finished", [1, 2])
    assert history.best.action_space.n == 2


@pytest.mark.slow
def test_a_run_that_fails_or_dies_is_reported_and_the_others_stay():
    def fragile(seed, how):
        if (how, seed) == ("raises", 1):
            raise ArithmeticError("<b>too steep</b>")
        if (how, seed) == ("dies", 0):
            os._exit(3)
        history = train(0)
        history[-1]["mean_return"] += how != "works"
        return history

    with pytest.warns(nbr.WorkerWarning) as caught:
        result = sweep(fragile, seeds=2, how=["raises", "dies", "works"])
    assert any("how=raises, seed 1 has failed" in str(each.message) for each in caught)
    assert {label: len(runs) for label, runs in result.histories.items()} == {
        "how=raises": 1,
        "how=dies": 1,
        "how=works": 2,
    }
    assert isinstance(result.errors["how=dies", 0], nbr.WorkerDied) and result.best == {"how": "works"}
    assert "how=raises, seed 1: failed: ArithmeticError: <b>too steep</b>" in repr(result)
    assert "<b>" not in result._repr_html_() and result.to_dataframe()["error"].notna().sum() == 2


def test_if_every_run_fails_the_first_error_is_raised():
    with pytest.warns(nbr.WorkerWarning), pytest.raises(ValueError, match="population must be at least 2"):
        sweep(train, seeds=1, population=[0, 1], backend="inline")


@pytest.mark.parametrize(
    ("function", "settings", "text"),
    [
        (lambda seed: None, {}, "train must return its learner's history.* seed 0, it returned None"),
        (train, {"rate": [1]}, r"train\(seed=..., rate=...\).*unexpected keyword argument 'rate'"),
        (train, {"seed": [1]}, "Pass seeds="),
        (train, {"population": []}, "list for population is empty"),
        (train, {"population": (64, 64)}, "population has 64 twice"),
        (train, {"seeds": [1, 1]}, "different seeds"),
        (train, {"seeds": 200, "population": range(2, 200)}, "39,600 runs, which is over the limit"),
        ([], {}, "sweep takes a function"),
    ],
)
def test_a_mistake_is_named(function, settings, text):
    with pytest.raises((TypeError, ValueError), match=text):
        sweep(function, backend="inline", **settings)


def test_values_without_a_short_text_get_labels_of_their_own():
    rates = [lambda left: left, lambda left: 1.0, None]
    result = sweep(lambda seed, rate: train(seed), seeds=1, rate=rates, backend="inline")
    assert list(result.histories) == ["rate=<lambda> #1", "rate=<lambda> #2", "rate=None"]
    assert result.best["rate"] is rates[0]


@pytest.mark.slow
def test_keras_runs_give_the_serial_bits_as_plain_graphs_and_optimizers_are_known_again(tmp_path):
    """A worker has one thread for TensorFlow's operations, as Binder does."""
    import keras

    def learn(seed, optimizer):
        keras.utils.set_random_seed(seed)
        net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "silu"), keras.layers.Dense(2)])
        with nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), seed=seed, backend="inline") as pool:
            settings = {"batch_size": 64, "jit_compile": False, "progress": False}
            return nbr.learn.ppo(pool, total_steps=128, optimizer=optimizer, **settings)

    def swept():
        optimizers = {"slow": keras.optimizers.SGD(0.01), "fast": keras.optimizers.SGD(0.1)}
        return sweep(learn, seeds=1, optimizer=optimizers.values(), folder=tmp_path, num_workers=1).histories

    first = swept()
    (fast,) = first["optimizer=SGD(learning_rate=0.1)"]
    assert fast["value_loss"].tolist() == learn(0, keras.optimizers.SGD(0.1))["value_loss"].tolist()
    assert [each[0]["seconds"] for (each,) in swept().values()] == [each[0]["seconds"] for (each,) in first.values()]


@pytest.mark.parametrize("scope", ["global", "enclosing"])
def test_a_count_beside_a_setting_hides_only_itself(scope, tmp_path):
    def cell(state, decay=1.0):
        body = ["def counted(seed):", " nonlocal decay", " decay *= 0.5", " state['calls'] += 1"]
        body += [" state['log'].append(seed)", " return train(seed, state['size'])"]
        lines = ["def make(state, decay):", *(f" {line}" for line in body), " return counted", "counted = make(s, d)"]
        names = {"__name__": "__main__", "train": train, "s": state, "d": decay}
        if scope == "global":
            lines = ["state, decay = s, d", *(line.replace("nonlocal", "global") for line in body)]
        exec("\n".join(lines), names)
        return sweep(names["counted"], seeds=1, folder=tmp_path, backend="inline").histories["counted"][0]["seconds"]

    first = cell({"size": 4, "calls": 0, "log": []})
    assert (cell({"size": 4, "calls": 7, "log": [1]}) == first).all()
    with pytest.raises(ValueError, match=r"state\['size'\] was 4, and is 6"):
        cell({"size": 6, "calls": 0, "log": []})
    with pytest.raises(ValueError, match="decay was 1, and is 2"):
        cell({"size": 4, "calls": 0, "log": []}, decay=2.0)


@pytest.mark.slow
def test_with_little_memory_one_runs_at_a_time_and_its_pool_has_the_cpus(tmp_path, monkeypatch):
    from nbrollout.runtime import resources

    def timed(seed):
        with nbr.RolloutPool("CartPole-v1") as pool:
            history = train(seed)
            history[-1].update(pid=os.getpid(), workers=pool.num_workers, draw=np.random.rand())
            return history

    def column(name, result):
        return [each[-1][name] for each in result.histories["timed"]]

    monkeypatch.setattr(resources, "cpus", lambda: 2)
    roomy = sweep(timed, seeds=2)
    assert len(set(column("pid", roomy))) == 2 and column("workers", roomy) == [1, 1]
    monkeypatch.setattr(resources, "memory", lambda *_: resources.Memory(2 << 30, "container", 250 << 20))
    tight = sweep(timed, seeds=2, num_workers=2)
    assert len(set(column("pid", tight))) == 1
    assert column("draw", tight) == column("draw", roomy) == [np.random.RandomState(seed).rand() for seed in (0, 1)]


CELLS = """
PAUSE = 0.05

def train(seed, generations):
    with nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2], seed), seed=seed) as pool:
        settings = dict(population=4, max_steps=20, callback=lambda history: time.sleep(PAUSE))
        return nbr.learn.cem(pool, generations=generations, **settings)
"""


@pytest.mark.slow
def test_in_a_kernel_it_draws_live_and_stop_keeps_what_has_finished(tmp_path):
    with Kernel(cwd=tmp_path) as kernel:
        kernel.run(IMPORTS + CELLS)
        request = kernel.start("nbr.learn.sweep(train, seeds=1, generations=[2, 10**6], folder='kept', num_workers=2)")
        shown = kernel._cells[request].messages
        kernel._read_until(lambda: any("running: " in str(each) and "1 run" in str(each) for each in shown[-1:]), 60)
        began = time.monotonic()
        kernel.interrupt()
        cell = kernel.wait(request)
        assert time.monotonic() - began < 5 and "2 workers" in str(cell.displays) and cell.stderr == ""
        assert cell.traceback == (
            "KeyboardInterrupt: 1 of 2 runs had finished. They are in nbr.learn.sweep.partial, and in 'kept'."
        )
        assert kernel.value("list(nbr.learn.sweep.partial.histories)") == ["generations=2"]
        until(lambda: kernel.descendants() == [], seconds=10)
        seconds = kernel.value("nbr.learn.sweep.partial.histories['generations=2'][0]['seconds']")
    with Kernel(cwd=tmp_path) as kernel:
        kernel.run(IMPORTS + "\n# A new comment." + CELLS)
        again = "nbr.learn.sweep(train, seeds=1, generations=[2], folder='kept')"
        assert kernel.value(f"{again}.histories['generations=2'][0]['seconds']") == seconds
        assert "the variable PAUSE was 0.05, and is 0" in kernel.execute(f"PAUSE = 0\n{again}").message

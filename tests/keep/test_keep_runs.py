"""`resume=`, `checkpoint=`, `eval_every=` and `tensorboard=`."""

import os
import pickle
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from kept_policies import CASES, dense, pool_for, unconvertible_network
from samples import record

import nbrollout as nbr
from nbrollout import learn
from nbrollout.learn.run import checkpoints, evaluation

SEARCH = {"generations": 6, "population": 12, "elite_fraction": 0.3, "episodes": 1, "max_steps": 10}
GRADIENTS = {"total_steps": 6 * 64, "batch_size": 64, "minibatch_size": 32}
LEARNERS = {
    "cem": (learn.cem, SEARCH),
    "cma_es": (learn.cma_es, SEARCH),
    "cma_es-diagonal": (learn.cma_es, SEARCH | {"diagonal": True}),
    "ppo": (learn.ppo, GRADIENTS),
    "ppo-shared": (learn.ppo, GRADIENTS | {"jit_compile": False}),
    "trpo": (learn.trpo, GRADIENTS | {"jit_compile": False}),
    "dqn": (learn.dqn, GRADIENTS | {"learning_starts": 0, "buffer_size": 200, "jit_compile": False}),
    "sac-full-buffer": (learn.sac, GRADIENTS | {"learning_starts": 0, "buffer_size": 100}),
}
NAMES = [name if name == "cem" else pytest.param(name, marks=pytest.mark.slow) for name in LEARNERS]


def left_or_right():
    return gym.wrappers.DiscretizeAction(gym.make("Pendulum-v1"), 2)


def pendulum(name="cem", *, weights_seed=0, hidden=4):
    net, env = nbr.NumpyMLP([3, hidden, 1 + (name in ("dqn", "ppo-shared"))], weights_seed), "Pendulum-v1"
    if name[0] != "c":
        weights, net = net.get_weights(), dense(net.sizes[-1], hidden=hidden)
        net.set_weights(weights)
    if name == "ppo-shared":
        net = type(net).__base__(net.inputs[0], [net.outputs[0][:, :1], net.outputs[0][:, 1:]])
    policy = nbr.SquashedGaussian(net, normalize=nbr.RunningNorm(), critic=net if name == "ppo-shared" else None)
    if name == "dqn":
        policy, env = nbr.EpsilonGreedy(net, 1.0, normalize=nbr.RunningNorm()), left_or_right
    return nbr.RolloutPool(env, policy, num_envs=4, seed=0, backend="inline")


def train(name, pool, **options):
    if "cma" in name:
        pytest.importorskip("cma")
    learner, settings = LEARNERS[name]
    return learner(pool, progress=False, **settings | options)


def stop_after(rows):
    return lambda history: len(history) == rows


def files_in(folder):
    return sorted(set(os.listdir(folder)) - {"checkpoint.lock"})


def figures(history):
    return np.array([history[name] for name in history.columns if name != "seconds"])


@pytest.mark.parametrize("name", NAMES)
def test_a_resumed_run_is_the_whole_run(name):
    every = 2 if name[0] == "c" else 128
    with pendulum(name) as pool, pendulum(name) as other:
        whole = train(name, pool, eval_every=every, eval_episodes=1)
        first = train(name, other, eval_every=every, eval_episodes=1, callback=stop_after(3))
        before = pickle.dumps(first)
        both = train(name, other, eval_every=every, eval_episodes=1, resume=first)
        assert len(first) == 3 and len(both) == 6 and both.ending == "finished" and pickle.dumps(first) == before
        np.testing.assert_allclose(figures(both), figures(whole), rtol=1e-4)
        np.testing.assert_allclose(other.policy.get_flat(), pool.policy.get_flat(), rtol=1e-4, atol=1e-6)
        assert (np.diff(both["seconds"]) > 0).all()


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_gives_a_new_policy_what_a_history_would(name, tmp_path, capsys):
    with pendulum(name) as pool, pendulum(name, weights_seed=1) as fresh:
        first = train(name, pool, checkpoint=tmp_path, callback=stop_after(3))
        from_disk = train(name, fresh, checkpoint=tmp_path)
        assert f"goes on from the checkpoint in {str(tmp_path)!r}" in capsys.readouterr().out
        assert fresh.seed != 0
        pool.reset(seed=fresh.seed)
        from_memory = train(name, pool, resume=pickle.loads(pickle.dumps(first)))
        np.testing.assert_allclose(figures(from_disk), figures(from_memory), rtol=1e-4)
        assert len(from_disk) == 6 and files_in(tmp_path) == ["checkpoint.zip"]
    with pendulum(name, weights_seed=2) as last:
        assert list(train(name, last, checkpoint=str(tmp_path))["seconds"]) == list(from_disk["seconds"])
        assert (last.policy.get_flat() == fresh.policy.get_flat()).all()


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", record.LEARNERS)
def test_checkpoints_of_every_format_still_go_on(name, version, tmp_path):
    if "cma" in name:
        pytest.importorskip("cma")
    sample = Path(record.__file__).with_name(f"checkpoint_{version}_{name}.zip")
    shutil.copy(sample, tmp_path / "checkpoint.zip")
    old = record.train(name, 2, tmp_path)
    assert (tmp_path / "checkpoint.zip").read_bytes() == sample.read_bytes() and (old.best is not None) == (
        name == "cem"
    )
    new = record.train(name, 3, tmp_path)
    assert len(new) == 3 and list(new["seconds"][:2]) == list(old["seconds"])


def test_what_does_not_fit_is_refused_and_left_alone(tmp_path):
    with pendulum() as pool, pendulum(hidden=5) as wider:
        other_run = train("cem", pool, generations=1)
        history = train("cem", pool, generations=2, seed=1, checkpoint=tmp_path)
        before, weights = (tmp_path / "checkpoint.zip").read_bytes(), wider.policy.get_flat()
        for source in ({"checkpoint": tmp_path}, {"resume": history}):
            with pytest.raises(ValueError, match="is from 'cem', so mine can't go on"):
                learn.Run("mine", pool, total=5, **source)
        with pytest.raises(ValueError, match=r"Weight 0 of the network.*\(3, 5\).*\(3, 4\)"):
            train("cem", wider, resume=history)
        with pytest.raises(ValueError, match=r"policy.net.sizes was \[3, 4, 1\], and is \[3, 5, 1\]"):
            train("cem", wider, seed=1, checkpoint=tmp_path)
        for options, text in [
            ({"checkpoint": tmp_path, "seed": 2}, "seed was 1, and is 2"),
            ({"checkpoint": tmp_path, "resume": other_run}, "another run than resume="),
            ({"checkpoint": tmp_path / "checkpoint.zip"}, "it is a file"),
            ({"checkpoint": True}, "must be a folder"),
            ({"tensorboard": tmp_path / "checkpoint.zip"}, "it is a file"),
            ({"resume": tmp_path / "other"}, "There is no checkpoint in"),
            ({"resume": 3}, "a learner's history or a checkpoint folder"),
            ({"eval_env": "Pendulum-v1"}, "eval_every"),
            ({"eval_every": 0}, "eval_every must be at least 1"),
        ]:
            with pytest.raises((ValueError, TypeError), match=text):
                train("cem", pool, **options)
        assert (tmp_path / "checkpoint.zip").read_bytes() == before and (wider.policy.get_flat() == weights).all()
        with pytest.warns(nbr.WorkerWarning, match="Raise the total"):
            assert len(train("cem", pool, generations=2, resume=history)) == 2
        assert len(train("cem", pool, generations=3, resume=history, checkpoint=tmp_path)) == 3
        (tmp_path / "checkpoint.zip").write_bytes(before[:-100])
        with pytest.raises(ValueError, match="damaged or was cut short"):
            train("cem", pool, checkpoint=tmp_path)
        assert (tmp_path / "checkpoint.zip").read_bytes() == before[:-100]


def count_visits(pool, total, *, on_row=lambda run: None, **options):
    """A user's own learner."""
    run, visits = learn.Run("count", pool, total=total, progress=False, **options), np.zeros(2)
    run.keep(visits=visits)
    draws = run.state.setdefault("draws", [])
    with run:
        while run.going:
            batch = run.collect(8)
            visits += 1
            draws.append(run.rng.random())
            run.record(batch, visits=visits[0], draws=sum(draws))
            on_row(run)
    return run.history


@pytest.mark.parametrize("ending", [KeyboardInterrupt, ZeroDivisionError])
def test_a_user_s_learner_is_saved_at_any_ending(ending, tmp_path):
    def fail(run):
        if run.done == 16:
            raise ending

    with pendulum() as pool:
        with pytest.raises(ending) as caught:
            count_visits(pool, 40, seed=0, checkpoint=tmp_path, on_row=fail)
        assert caught.value.history is pool.partial
        assert len(count_visits(pool, 24, resume=pool.partial)) == 3
        rows = []
        resumed = count_visits(pool, 40, seed=0, checkpoint=tmp_path, on_row=rows.append)
    assert len(rows) == 3 and list(resumed["visits"]) == [1, 2, 3, 4, 5]
    assert list(resumed["draws"]) == list(np.cumsum(np.random.default_rng(0).random(5)))


def test_a_failed_save_or_nan_keeps_the_checkpoint_before(tmp_path, monkeypatch):
    def full(*args, **options):
        raise OSError(28, "No space left on device")

    def spoil(run):
        pool.policy.net.weights[0][0] = np.nan

    monkeypatch.setattr(checkpoints, "SECONDS_BETWEEN_SAVES", 0)
    with pendulum() as pool:
        count_visits(pool, 8, checkpoint=tmp_path)
        before = (tmp_path / "checkpoint.zip").read_bytes()
        with monkeypatch.context() as patch, pytest.warns(nbr.WorkerWarning, match="No space left") as warned:
            patch.setattr(np.lib.format, "write_array", full)
            assert count_visits(pool, 40, checkpoint=tmp_path).ending == "finished"
        assert len(warned) == 1
    with pendulum() as pool:
        with pytest.raises(FloatingPointError, match="NaN in the weights"):
            count_visits(pool, 16, checkpoint=tmp_path, on_row=spoil)
        assert pool.partial.ending == "failed"
        with pytest.raises(ValueError, match="NaN in the weights"):
            count_visits(pool, 24, resume=pool.partial)
    assert (tmp_path / "checkpoint.zip").read_bytes() == before and files_in(tmp_path) == ["checkpoint.zip"]


def test_what_cannot_be_kept_is_refused_at_once(tmp_path):
    with pendulum() as pool:
        run = learn.Run("mine", pool, total=10**9, checkpoint=tmp_path, progress=False)
        with pytest.raises(TypeError, match=r"count is 3.*run\.state"):
            run.keep(count=3)
        run.state["seen"] = iter([1, 2])
        with pytest.raises(TypeError, match=r"run\.state holds a list_iterator"):
            run.record(run.collect(4))


def test_evaluation_scores_fixed_episodes_keeps_the_best_and_changes_no_training():
    scores = []

    def score(history):
        scores.append(pool.episodes(3, seed=evaluation.SEED, deterministic=True, max_steps=10).returns.mean())

    with pendulum() as pool, pendulum() as other:
        history = train("cem", pool, eval_every=np.int64(2), eval_episodes=3, callback=score)
        plain = train("cem", other)
        np.testing.assert_allclose(history["eval_return"], np.where(np.arange(6) % 2, scores, np.nan))
        assert list(history["mean_return"]) == list(plain["mean_return"]) and plain.best is None

        def worsen(run):
            pool.policy.set_flat(np.ones(21) * run.done)

        history = count_visits(pool, 48, eval_every=8, eval_episodes=3, on_row=worsen)
        assert history["eval_return"][-1] < history["eval_return"].max()
        pool.policy = history.best
        best = pool.episodes(3, seed=evaluation.SEED, deterministic=True).returns.mean()
        assert best == pytest.approx(history["eval_return"].max())


def test_evaluation_ends_in_an_env_without_a_time_limit():
    net = nbr.NumpyMLP([1, 4])
    net.set_weights([np.zeros((1, 4)), [1, 0, 0, 0]])
    with nbr.RolloutPool("CliffWalking-v1", nbr.Categorical(net), num_envs=1, backend="inline") as pool:
        assert count_visits(pool, 8, eval_every=8, eval_episodes=1)[-1]["eval_return"] == -10_000


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:LiteRT can't run the network")
@pytest.mark.parametrize("name", ["recurrent", "nested", "subclassed", "unconvertible"])
def test_every_kind_of_policy_is_evaluated_and_checkpointed(name, tmp_path):
    make = CASES[name][2] if name in CASES else lambda: nbr.Categorical(unconvertible_network())
    options = {"population": 4, "episodes": 1, "eval_every": 1, "checkpoint": tmp_path, "progress": False}
    weights = []
    for _ in range(2):
        with pool_for(name if name in CASES else "numpy", make()) as pool:
            history = learn.cem(pool, generations=1, **options)
            weights.append(pool.policy.get_flat())
    assert (weights[0] == weights[1]).all() and history[0]["eval_return"] == 5
    history.best.save(tmp_path / "best.zip")
    with pool_for(name if name in CASES else "numpy", make()) as pool:
        pool.policy.load(tmp_path / "best.zip")
        assert (pool.policy.get_flat() == weights[0]).all()


@pytest.mark.slow
def test_tensorboard_reads_every_column(tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    import tensorflow as tf

    with pendulum() as pool:
        options = {"eval_every": 2, "callback": lambda history: history[-1].update(level=np.float32(len(history)))}
        first = train("cem", pool, generations=2, tensorboard=tmp_path / "logs", **options)
        history = train("cem", pool, generations=4, tensorboard=str(tmp_path / "logs"), resume=first, **options)
    assert list(history["level"]) == [1, 2, 3, 4]
    logs = reader.EventAccumulator(str(tmp_path / "logs")).Reload()
    assert set(logs.PluginTagToContent("scalars")) == set(history.columns)
    for name in history.columns:
        logged = {event.step: float(tf.make_ndarray(event.tensor_proto)) for event in logs.Tensors(name)}
        assert logged == pytest.approx({row["generations"]: row[name] for row in history if name in row})

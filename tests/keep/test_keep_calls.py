"""A called, frozen, loaded or exported policy acts as the workers do."""

import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from kept_policies import BOX, CASES, Sampled, dense, make_head, pool_for, subclassed_network, unconvertible_network

import nbrollout as nbr
from nbrollout.core.spaces import leaves_of, map_nested

NAMES = [name if name == "numpy" else pytest.param(name, marks=pytest.mark.slow) for name in CASES]


def assert_close(ours, theirs, **options):
    map_nested(lambda a, b: np.testing.assert_allclose(a, b, **{"rtol": 1e-4, "atol": 1e-5, **options}), ours, theirs)


def row(nested, at):
    return map_nested(lambda part: part[at], nested)


def played(name, head):
    """A worker's deterministic episode, and the actions that its env got."""
    with pool_for(name, head) as pool:
        episode = pool.episodes(1, deterministic=True)[0]
    clipped = map_nested(np.copy, episode.actions)
    for part, space in zip(leaves_of(clipped), getattr(head.action_space, "spaces", {"": head.action_space}).values()):
        if isinstance(space, spaces.Box):
            np.clip(part, space.low, space.high, out=part)
    return episode, clipped


def with_spaces(head, observation_space=BOX, action_space=None):
    head.observation_space, head.action_space = observation_space, action_space or spaces.Discrete(4)
    return head


@pytest.mark.parametrize("name", NAMES)
def test_every_form_takes_the_actions_that_a_worker_took(name, tmp_path):
    head = make_head(name)
    episode, actions = played(name, head)
    head.save(tmp_path / "policy.zip")
    restored = CASES[name][2]()
    restored.load(tmp_path / "policy.zip")
    frozen = head.frozen()
    for policy in (
        head,
        frozen,
        pickle.loads(pickle.dumps(frozen)),
        nbr.load_policy(tmp_path / "policy.zip"),
        restored,
    ):
        assert policy.observation_space == CASES[name][0] and policy.action_space == CASES[name][1]
        state = None
        for t in range(len(episode)):
            action = policy(row(episode.observations, t), deterministic=True, state=state)
            action, state = action if name == "recurrent" else (action, None)
            assert policy.action_space.contains(action)
            assert_close(action, row(actions, t), rtol=0, atol=0)
        if name != "recurrent":
            assert_close(policy(row(episode.observations, slice(-1)), deterministic=True), actions, rtol=0, atol=0)


@pytest.mark.parametrize("name", NAMES)
def test_a_loaded_policy_gives_a_pool_the_data_that_the_head_gave(name, tmp_path):
    head = make_head(name)
    head.save(tmp_path / "policy.zip")
    restored = CASES[name][2]()
    restored.load(tmp_path / "policy.zip")
    found = []
    for policy in (head, nbr.load_policy(tmp_path / "policy.zip"), restored):
        with pool_for(name, policy) as pool:
            first, second = pool.collect(4), pool.collect(4)
            likeliest = pool.episodes(2, seed=1, deterministic=True)
            found.append([first.actions, first.extras, second.actions, second.extras, likeliest[1].actions])
            assert first.policy_version == second.policy_version and pool.engine != "tensorflow"
    for other in found[1:]:
        assert other[1].keys() == found[0][1].keys()
        assert_close(other, found[0], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_keras_exports_the_likeliest_action(name, tmp_path):
    import tensorflow as tf

    head = make_head(name)
    episode, actions = played(name, head)
    model = head.to_keras()
    head.set_flat(-head.get_flat())
    model.export(tmp_path / "exported", verbose=False)
    observations = row(episode.observations, slice(-1))
    if name == "nested":
        del observations["mission"]
    exported = tf.saved_model.load(tmp_path / "exported")
    for run in (model, exported.serve):
        if name != "recurrent":
            assert_close(run(observations), actions)
            continue
        state = [np.ones((1, 6), "f4"), np.zeros((1, 6), "f4")]
        for t in range(len(episode)):
            action, *state = run([observations[t : t + 1], *map(np.asarray, state)])
            assert action[0] == actions[t]


@pytest.mark.slow
def test_a_stock_network_s_export_also_saves_as_keras_and_converts_to_litert(tmp_path):
    import keras
    from ai_edge_litert.interpreter import Interpreter

    head = with_spaces(nbr.Categorical(dense(4), normalize=nbr.RunningNorm()))
    observations = np.random.default_rng(0).normal(3, 2, (50, 3)).astype("f4")
    head.normalize.update(observations)
    expected = head(observations, deterministic=True)
    assert len(set(expected)) > 1
    head.to_keras().save(tmp_path / "policy.keras")
    assert_close(keras.saving.load_model(tmp_path / "policy.keras")(observations), expected)
    head.to_keras().export(str(tmp_path / "policy.tflite"), format="litert", verbose=False)
    runner = Interpreter(str(tmp_path / "policy.tflite")).get_signature_runner()
    (actions,) = runner(**dict.fromkeys(runner.get_input_details(), observations)).values()
    assert_close(actions, expected)


@pytest.mark.parametrize("name", [name for name in NAMES if name != "dict-action"][:-1])
def test_samples_have_the_head_s_distribution(name):
    np.random.seed(0)
    head = make_head(name)
    head.set_flat(np.random.default_rng(0).normal(0, 0.2, len(head.get_flat())))  # Larger means end up on a bound.
    with pool_for(name, head, num_envs=1) as pool:
        observation = row(pool.collect(1).observations, 0)
    many = map_nested(lambda part: np.repeat(part, 4000, 0), observation)

    class Fixed(Sampled):
        def reset(self, *, seed=None, options=None):
            return row(observation, 0), {}

        def step(self, action):
            return row(observation, 0), 0.0, True, False, {"action": action}

    with nbr.RolloutPool(Fixed(*CASES[name][:2]), head, num_envs=4, backend="inline", seed=0) as pool:
        theirs = np.array([info["action"] for infos in pool.collect(1000).infos for info in infos], float)
    np.random.seed(0)
    ours = head.frozen()(many)
    ours = (ours[0] if name == "recurrent" else ours).astype(float)
    assert (theirs.std(0) > 0).all()
    assert (np.abs(ours.mean(0) - theirs.mean(0)) < 0.1 * theirs.std(0)).all()
    np.testing.assert_allclose(ours.std(0), theirs.std(0), rtol=0.25)


@pytest.mark.slow
def test_a_head_follows_every_change_and_a_frozen_policy_none():
    wide = spaces.Box(-100, 100, (2,))
    head = with_spaces(nbr.Gaussian(subclassed_network(), normalize=nbr.RunningNorm()), action_space=wide)
    observation = np.float32([0.1, 0.2, -0.3])
    frozen = head.frozen()
    seen = [first := frozen(observation, deterministic=True)]
    for change in (
        lambda: head.set_flat(head.get_flat() + 0.5),
        lambda: setattr(head.net, "scale", 3.0),
        lambda: head.net.shift.assign_add([1, 1]),
        lambda: head.normalize.update(np.float32([[0, 0, 0], [1, 2, 3]])),
        lambda: head.normalize.mean.fill(0),
        lambda: setattr(head, "net", subclassed_network()),
    ):
        head(observation)
        change()
        seen.append(head(observation, deterministic=True))
        assert_close(seen[-1], head.net(head.normalize(observation[None]))[0][0])
        assert (frozen(observation, deterministic=True) == first).all()
    assert len({action.tobytes() for action in seen}) == len(seen)


def test_input_as_people_write_it_gives_the_same_action():
    head = with_spaces(nbr.Deterministic(nbr.NumpyMLP([3, 2], 0)), action_space=spaces.Box(-9, 9, (2,)))
    expected = head(np.float32([1, 2, 3]))
    for observation in ([1, 2, 3], (1.0, 2.0, 3.0), np.float64([1, 2, 3]), np.arange(7)[1:4]):
        assert (head(observation) == expected).all()
    assert head(np.ones((5, 4, 3))).shape == (5, 4, 2) and head(np.ones((3, 3))).shape == (3, 2)
    lake = with_spaces(nbr.Categorical(nbr.NumpyMLP([1, 4], 0)), spaces.Discrete(16))
    env = gym.make("FrozenLake-v1")
    env.step(lake(env.reset(seed=0)[0]))  # It looks the action up in a dict.
    assert lake([0, 5, 7]).shape == (3,)
    assert copy.deepcopy(lake)(3, deterministic=True) == lake(np.int64(3), deterministic=True)


def test_mistakes_in_a_call_are_named():
    head = nbr.Categorical(nbr.NumpyMLP([3, 4], 0))
    with pytest.raises(ValueError, match="Make a pool with it first"):
        head([0, 0, 0])
    with_spaces(head)
    for arguments, options, text in [
        (([0, 0],), {}, r"shape \(2,\).*needs shape \(3,\)"),
        (((np.zeros(3), {}),), {}, "Unpack env.reset"),
        ((None,), {}, "observation"),
        ((np.zeros((0, 3)),), {}, "no observation"),
        (([0, 0, 0],), {"state": np.zeros(2)}, "isn't recurrent"),
        (([0, 0, 0],), {"mask": [1, 0]}, r"mask has shape \(2,\), but needs \(4,\)"),
        (([0, 0, 0],), {"mask": [0, 1, 2, 3]}, "1 for each legal action"),
        (([0, 0, 0],), {"mask": [0, 0, 0, 0]}, "allows no action"),
    ]:
        with pytest.raises((ValueError, TypeError), match=text):
            head(*arguments, **options)
    with pytest.warns(nbr.WorkerWarning, match="NaN"), pytest.raises(FloatingPointError, match="observation holds NaN"):
        head([np.nan, 0, 0])
    with pytest.raises(ValueError, match="mask= is for"):
        with_spaces(nbr.Gaussian(nbr.NumpyMLP([3, 3])), BOX, BOX)([0, 0, 0], mask=[1, 1, 1])


@pytest.mark.parametrize("make", [nbr.Categorical, nbr.Deterministic, lambda net: nbr.EpsilonGreedy(net, 0.7)])
def test_a_mask_is_never_broken(make):
    policy, rng = with_spaces(make(nbr.NumpyMLP([3, 4], 0))).frozen(), np.random.default_rng(0)
    masks = rng.random((500, 4)) < 0.4
    masks[np.arange(500), rng.integers(4, size=500)] = True
    for deterministic in (False, True):
        actions = policy(rng.normal(size=(500, 3)), mask=masks.astype(np.int8), deterministic=deterministic)
        assert masks[np.arange(500), actions].all()


@pytest.mark.slow
def test_threads_may_share_a_frozen_policy():
    frozen = make_head("squashed").frozen()
    batches = [np.random.default_rng(size).normal(size=(size, 3)) for size in range(1, 9)] * 100
    expected = [frozen(batch, deterministic=True) for batch in batches]
    with ThreadPoolExecutor(4) as threads:
        assert_close(list(threads.map(lambda batch: frozen(batch, deterministic=True), batches)), expected)


@pytest.mark.slow
def test_a_network_that_litert_cannot_run_is_called_saved_and_loaded_but_not_frozen(tmp_path):
    head, observations = with_spaces(nbr.Categorical(unconvertible_network())), np.random.randn(20, 3)
    expected = np.argmax(head.net(observations), 1)
    assert (head(observations, deterministic=True) == expected).all()
    assert (np.asarray(head.to_keras()(observations)) == expected).all()
    with pytest.raises(ValueError, match=r"can't be frozen.*Bessel"):
        head.frozen()
    with pytest.warns(nbr.WorkerWarning, match="load_policy can't open it"):
        head.save(tmp_path / "policy.zip")
    with pytest.raises(ValueError, match=r"Bessel.*policy\.load\(path\)"):
        nbr.load_policy(tmp_path / "policy.zip")
    (other := nbr.Categorical(unconvertible_network())).load(tmp_path / "policy.zip")
    assert (other(observations, deterministic=True) == expected).all()


@pytest.mark.slow
def test_a_file_runs_without_tensorflow_or_the_author_s_classes(tmp_path):
    head = make_head("subclassed")
    head.save(tmp_path / "policy.zip")
    code = """
import sys, gymnasium as gym, nbrollout as nbr
agent = nbr.load_policy("policy.zip")

class Judged(gym.Env):
    observation_space, action_space, judge = agent.observation_space, agent.action_space, None
    def reset(self, *, seed=None, options=None):
        return self.observation_space.low, {}
    def step(self, action):
        pay = float(self.judge([1, 2, 3])[1]) if self.judge else -1.0
        return self.observation_space.low, pay, True, False, {"has": "tensorflow" in sys.modules}

rewards = []
for workers in (1, 2):
    with nbr.RolloutPool(Judged, agent, num_envs=2, num_workers=workers, backend="spawn") as pool:
        pool.set_attr("judge", agent)
        assert not any(info["has"] for infos in pool.collect(2).infos for info in infos)
        rewards.append(pool.episodes(20, seed=0).returns.tolist())
assert rewards[0] == rewards[1] and min(rewards[0]) >= 0 and "tensorflow" not in sys.modules
print(agent([1, 2, 3], deterministic=True).tolist())
"""
    ran = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert (ran.stdout, ran.stderr) == (f"{head([1, 2, 3], deterministic=True).tolist()}\n", "")


def test_a_pool_refuses_by_name_what_a_frozen_policy_cannot_do():
    frozen = make_head("numpy").frozen()
    with pytest.raises(ValueError, match=r"observation space Box.*the env has Box"):
        nbr.RolloutPool("CartPole-v1", frozen, backend="inline")
    with pytest.raises(ValueError, match="Leave engine out"):
        pool_for("numpy", frozen, engine="tensorflow")
    with pool_for("numpy", frozen) as pool:
        for train in (lambda: pool.evaluate(np.zeros((1, 68))), lambda: nbr.learn.cem(pool, generations=1)):
            with pytest.raises(TypeError, match="FrozenPolicy"):
                train()
        stream = pool.stream(2)
        assert next(stream).extras.keys() == {"log_probs", "values", "next_values"}
        stream.close()
        pool.policy = None
        assert not pool.collect(1).extras
        pool.policy = frozen
        assert pool.collect(1).extras

"""No illegal action is ever taken, and the masks in a batch are those of its states."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from game_envs import STATES, Maze, inline, legal
from gymnasium.vector import AutoresetMode
from hypothesis import given, settings
from hypothesis import strategies as st

import nbrollout as nbr

POLICIES = {
    "random": lambda table: nbr.Random("legal"),
    "logits": lambda table: nbr.Categorical(10 * table, mask="legal"),
    "probabilities": lambda table: nbr.Categorical(np.exp(table), False, mask="legal"),
    "epsilon": lambda table: nbr.EpsilonGreedy(table.round(), 0.5, mask="legal"),
    "epsilon-net": lambda table: nbr.EpsilonGreedy(nbr.NumpyMLP(table.shape, 0), 0.5, mask="legal"),
    "deterministic": lambda table: nbr.Deterministic(table, mask="legal"),
}


def assert_true_masks(rows, sizes):
    for states, masks in (("observations", "mask"), ("next_observations", "next_mask")):
        found = rows[states]["state"] if isinstance(rows[states], dict) else rows[states]
        np.testing.assert_array_equal(rows[masks], [legal(state, sizes) for state in found], strict=True)


@settings(max_examples=80, derandomize=True, deadline=None, database=None)
@given(
    source=st.sampled_from(["observation", "info", "parts", "method"]),
    sizes=st.lists(st.integers(2, 5), min_size=1, max_size=3).map(tuple),
    start=st.integers(-2, 2),
    name=st.sampled_from(list(POLICIES)),
    mode=st.sampled_from([None, None, *AutoresetMode]),
    steps=st.lists(st.integers(1, 12), min_size=1, max_size=3),
)
@pytest.mark.slow
def test_no_illegal_action_is_taken_in_any_call(source, sizes, start, name, mode, steps):
    sizes = sizes[:1] if "epsilon" in name else sizes
    make = env = functools.partial(Maze, source, sizes, start)
    if mode is not None:

        class Lenient(gym.Wrapper):
            """Gymnasium's vector envs don't copy an info's arrays, and `Maze` reuses one."""

            def step(self, action):
                *rest, info = super().step(action)
                return *rest, {key: np.copy(value) if source == "info" else value for key, value in info.items()}

        env = nbr.Batched(lambda n: gym.vector.SyncVectorEnv([lambda: Lenient(make())] * n, autoreset_mode=mode))
    policy = POLICIES[name](np.random.default_rng(0).normal(size=(STATES, sum(sizes))))
    with inline(env, policy) as pool:
        if (source, mode) == ("method", AutoresetMode.SAME_STEP):
            with pytest.raises(nbr.WorkerError, match="use NEXT_STEP"):
                pool.collect(1)
            return
        for count in steps:
            assert_true_masks(pool.collect(count).flatten(), sizes)
        for _, batch in zip(range(2), pool.stream(3)):
            assert_true_masks(batch.flatten(), sizes)
        assert_true_masks(pool.episodes(5).flatten(), sizes)
        if name != "random":
            scores = pool.evaluate([policy.get_flat()] * 2, episodes=3, seed=1, deterministic=True)
            pool.policy = policy.frozen()
            assert scores[1] == pytest.approx(pool.episodes(3, seed=1, deterministic=True).returns.mean())


@pytest.mark.parametrize("name", ["random", "logits", "epsilon"])
@pytest.mark.slow
def test_actions_and_log_probs_follow_the_masked_distribution(name):
    policy = POLICIES[name](
        table := np.random.default_rng(0).normal(size=(STATES, 4)) / (10 if name == "logits" else 1)
    )
    with inline(Maze, policy, num_envs=8) as pool:
        rows = pool.collect(1500).flatten()
    for state in range(1, STATES):
        mask, here = legal(state, (4,)), rows["observations"] == state
        chances = mask * (np.exp(10 * table[state]) if name == "logits" else 1.0)
        chances /= chances.sum()
        if name == "epsilon":
            is_best = mask & (table[state].round() == table[state].round()[mask].max())
            chances = chances / 2 + is_best / is_best.sum() / 2
        np.testing.assert_allclose(np.bincount(rows["actions"][here], minlength=4) / here.sum(), chances, atol=0.06)
        if name != "random":
            np.testing.assert_allclose(np.exp(rows["log_probs"][here]), chances[rows["actions"][here]], rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["random", "epsilon"])
def test_masked_data_depends_neither_on_the_workers_nor_on_the_calls(name):
    policy, found = POLICIES[name](np.zeros((500, 6))), []
    policy.mask = "action_mask"
    for workers, calls in ((1, [250]), (2, [1, 199, 50])):
        with inline("Taxi-v4", policy, backend="spawn", num_workers=workers) as pool:
            rows = [pool.collect(steps).flatten() for steps in calls]
        found.append({key: np.concatenate([each[key] for each in rows]) for key in rows[0]})
    np.testing.assert_equal(*found)
    assert found[0]["rewards"].min() > -10 and found[0]["truncated"].any()


@pytest.mark.parametrize("is_batched", [False, True])
def test_a_mask_can_be_turned_on_and_off_between_calls(is_batched):
    env = nbr.Batched(lambda n: gym.make_vec("Taxi-v4", n)) if is_batched else "Taxi-v4"
    policy, taxi = nbr.EpsilonGreedy(np.zeros((500, 6)), 1.0), gym.make("Taxi-v4").unwrapped
    with inline(env, policy) as pool:
        for steps in (7, 192, 3):  # The second ends just as the episodes do.
            policy.mask = None
            assert "mask" not in pool.collect(steps).extras
            policy.mask = "action_mask"
            rows = pool.collect(1).flatten()
            assert (rows["mask"] == [taxi.action_mask(state) for state in rows["observations"]]).all()


class Faulty(gym.Wrapper):
    def __init__(self, mask):
        super().__init__(Maze())
        self.mask = mask

    def step(self, action):
        observation, reward, *_, info = super().step(action)
        self.unwrapped.state = observation = observation or 1
        info = {"legal": self.unwrapped._mask()}
        if self.unwrapped.steps == 2:
            info = {} if self.mask is None else {"legal": self.mask}
        return observation, reward, False, False, info


@pytest.mark.parametrize(
    ("mask", "text"),
    [
        (None, "There is no mask 'legal'"),
        ([1, 1, 1], r"The mask 'legal' has shape \(3,\), but needs \(4,\)"),
        (True, r"The mask 'legal' has shape \(\)"),
        ("1010", "The mask 'legal' is '1010'"),
        (np.zeros(4, bool), "The mask 'legal' is .*allows no action"),
        (np.array([0, -np.inf, 0, 0]), "must hold 1 for each legal action"),
        ([0, 1, 2, 3], "must hold 1 for each legal action"),
    ],
)
def test_a_bad_mask_gets_an_error_that_names_the_env_the_step_and_the_mask(mask, text):
    with inline([Maze, functools.partial(Faulty, mask)], nbr.Random("legal"), num_envs=2) as pool:
        for call in (lambda: pool.collect(5), lambda: pool.episodes(2, max_steps=5)):
            with pytest.raises(nbr.WorkerError, match=rf"(?s)env 1 .*at step [12] .*{text}"):
                call()


def test_mistakes_about_masks_are_refused_by_name():
    with pytest.raises(TypeError, match="must be the name"):
        nbr.Categorical(np.zeros((2, 2)), mask=[1, 0])
    with pytest.raises(ValueError, match="Discrete and MultiDiscrete actions"):
        inline("Pendulum-v1", nbr.Random("legal"))
    with pytest.raises(ValueError, match=r"The mask 'state'.*needs shape \(4,\)"):
        inline(Maze("observation"), nbr.Random("state"))
    with pytest.raises(ValueError, match="a score for each"):
        inline(Maze, nbr.Deterministic(np.zeros(STATES, int), mask="legal"))
    with inline("Taxi-v4", policy := nbr.Categorical(np.zeros((500, 6)), mask="action_masks")) as pool:
        with pytest.raises(nbr.WorkerError, match=r"(?s)env 0 .*step 0.*'action_masks'.*\['prob', 'action_mask'\]"):
            pool.collect(1)
        with pytest.raises(ValueError, match=r"mask=info\['action_masks'\]"):
            policy(3)


def keras_head(source, make=nbr.Categorical, **options):
    from keras import Input, Sequential, layers

    return make(Sequential([Input((STATES,)), layers.Dense(8, "tanh"), layers.Dense(4)]), mask="legal", **options)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["observation", "info"])
@pytest.mark.parametrize("make", [nbr.Categorical, functools.partial(nbr.EpsilonGreedy, epsilon=0.3)])
def test_the_loss_a_call_a_file_and_an_export_honour_the_mask(source, make, tmp_path, recwarn):
    import tensorflow as tf

    head = keras_head(source, make)
    with inline(Maze(source), head) as pool:
        batch, likeliest = pool.collect(30), pool.episodes(9, deterministic=True).flatten()
        assert pool.engine == "litert" and not [each for each in recwarn if each.category is nbr.WorkerWarning]
    mask = {"mask": batch.extras["mask"]} if source == "info" else {}
    with tf.GradientTape() as tape:
        log_probs, entropy = (
            head.log_prob(batch.observations, batch.actions, **mask),
            head.entropy(batch.observations, **mask),
        )
        loss = log_probs + entropy
    np.testing.assert_allclose(log_probs, batch.extras["log_probs"], atol=1e-5)
    assert (entropy <= np.log(batch.extras["mask"].sum(-1)) + 1e-5).numpy().all()
    assert all(each is None or np.isfinite(each).all() for each in tape.gradient(loss, head.net.trainable_weights))
    if source == "info":
        with pytest.raises(ValueError, match=r'mask=batch.extras\["mask"\]'):
            head.entropy(batch.observations)
    head.save(tmp_path / "policy.zip")
    observations, mask = likeliest["observations"], {"mask": likeliest["mask"]} if source == "info" else {}
    for policy in (head, nbr.load_policy(tmp_path / "policy.zip")):
        assert (policy(observations, deterministic=True, **mask) == likeliest["actions"]).all()
    exported = head.to_keras()([observations, likeliest["mask"]] if mask else observations)
    assert (np.asarray(exported) == likeliest["actions"]).all()


@pytest.mark.slow
def test_ppo_learns_the_best_legal_action_and_its_first_ratio_is_one():
    with inline(Maze, keras_head("info"), num_envs=8) as pool:
        still = nbr.learn.ppo(pool, total_steps=256, learning_rate=1e-12, jit_compile=False, progress=False)
        assert abs(still[0]["kl"]) < 1e-6
        nbr.learn.ppo(pool, total_steps=12_000, batch_size=1000, learning_rate=0.01, gamma=0, progress=False)
        rows = pool.episodes(50, deterministic=True).flatten()
    assert (rows["actions"] == 3 - rows["mask"][:, ::-1].argmax(1)).all()


@pytest.mark.slow
def test_a_recurrent_normalised_head_is_masked_too():
    from keras import Input, Model, layers

    state, memory = Input((STATES,), name="state"), Input((5,))
    output, (after,) = layers.GRUCell(5)(state, [memory])
    net = Model([state, memory], [layers.Dense(4)(output), after])
    head = nbr.Categorical(net, state=np.zeros(5), normalize=nbr.RunningNorm(), mask="legal")
    with inline(Maze("observation"), head) as pool:
        head.normalize.update(pool.collect(20))
        rows = pool.collect(20).flatten()
    assert_true_masks(rows, (4,))
    np.testing.assert_allclose(
        head.log_prob(rows["observations"], rows["actions"], rows["state"]), rows["log_probs"], atol=1e-5
    )

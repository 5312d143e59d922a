"""`Hybrid` samples each part of an action from its own output, and agrees with SciPy about the chances."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from scipy import special, stats

import nbrollout as nbr
from nbrollout.core.spaces import leaves_of, map_nested

MIXED = spaces.Dict(
    [
        ("steer", spaces.Box(-1, 1, (2,))),
        ("arm", spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-1, 1, (1,))])),
        ("gear", spaces.Discrete(3, start=-1)),
        ("lights", spaces.MultiBinary([2, 2])),
    ]
)
LOG_STD = np.array([-0.5, 0.3, -1.0])
SWITCHES = spaces.MultiBinary(3)


class Acts(gym.Env):
    """Takes any action of its space, and ends after seven steps. With `spread=0` it always observes the same."""

    observation_space = spaces.Box(-3, 3, (2,))

    def __init__(self, action_space, spread=1.0):
        self.action_space = action_space
        self.spread = spread

    def observe(self):
        return (1 + self.spread * self.np_random.uniform(-1, 1, 2)).astype("f4")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        return self.observe(), 0.0, self.steps == 7, False, {"is_in_space": self.action_space.contains(action)}


def pool_of(space, head, spread=1.0, **options):
    options = {"num_envs": 4, "seed": 0, "backend": "inline"} | options
    return nbr.RolloutPool(functools.partial(Acts, space, spread), head, **options)


def network(outputs):
    """`outputs` is called with a function that makes a dense last layer."""
    import keras

    keras.utils.set_random_seed(0)
    x = keras.Input((2,))
    return keras.Model(x, outputs(lambda *arguments, **options: keras.layers.Dense(*arguments, **options)(x)))


def assert_same(ours, theirs):
    map_nested(np.testing.assert_array_equal, ours, theirs)


@pytest.fixture(scope="module")
def mixed():
    net = network(lambda out: {"arm": (out(5), out(1)), "gear": out(3), "lights": out(4), "steer": out(2), "v": out(1)})
    return nbr.Hybrid(net, LOG_STD, critic=net)


def scipy_parts(head, observations):
    """The Gaussian of all three Box dimensions, the chances of the three choices, and those of the four switches."""
    out = map_nested(lambda part: np.asarray(part, float), head.net(observations))
    normal = stats.norm(np.hstack([out["steer"], out["arm"][1]]), np.exp(head.log_std))
    logits = [out["arm"][0][:, :2], out["arm"][0][:, 2:], out["gear"]]
    return normal, [special.softmax(each, 1) for each in logits], special.expit(out["lights"])


def columns(actions):
    """The actions in the same three groups."""
    choices = [*actions["arm"][0].T, actions["gear"] + 1]
    return np.hstack([actions["steer"], actions["arm"][1]]), choices, actions["lights"].reshape(-1, 4)


@pytest.mark.slow
def test_log_probs_entropy_and_kl_are_scipy_s(mixed, monkeypatch):
    with pool_of(MIXED, mixed) as pool:
        batch = pool.collect(20)
    assert all(info["is_in_space"] for step in batch.infos for info in step) and abs(batch.actions["steer"]).max() > 1
    rows = batch.flatten()
    normal, chances, switches = scipy_parts(mixed, rows["observations"])
    boxes, choices, lights = columns(rows["actions"])
    expected = normal.logpdf(boxes).sum(1) + stats.bernoulli(switches).logpmf(lights).sum(1)
    expected += sum(np.log(each[np.arange(80), taken]) for each, taken in zip(chances, choices))
    np.testing.assert_allclose(rows["log_probs"], expected, atol=1e-4)
    np.testing.assert_allclose(mixed.log_prob(batch.observations, batch.actions), expected.reshape(20, 4), atol=1e-4)
    np.testing.assert_allclose(mixed.value(batch.observations), batch.extras["values"], atol=1e-5)
    entropy = normal.entropy().sum(1) + stats.bernoulli(switches).entropy().sum(1)
    entropy += sum(stats.entropy(each, axis=1) for each in chances)
    np.testing.assert_allclose(mixed.entropy(rows["observations"]), entropy, atol=1e-4)

    before = mixed.distribution(rows["observations"])
    monkeypatch.setattr(mixed, "log_std", 0.1)
    other_normal, other_chances, other_switches = scipy_parts(mixed, rows["next_observations"])
    squares = normal.var() + (normal.mean() - other_normal.mean()) ** 2
    kl = (np.log(other_normal.std() / normal.std()) + squares / (2 * other_normal.var()) - 0.5).sum(1)
    kl += sum(stats.entropy(p, q, axis=1) for p, q in zip(chances, other_chances))
    kl += stats.entropy([switches, 1 - switches], [other_switches, 1 - other_switches]).sum(1)
    np.testing.assert_allclose(before.kl(mixed.distribution(rows["next_observations"])), kl, atol=1e-4)


@pytest.mark.slow
def test_the_parts_are_drawn_independently_with_their_own_chances(mixed):
    with pool_of(MIXED, mixed, spread=0.0) as pool:
        rows = pool.collect(1000).flatten()
    normal, chances, switches = scipy_parts(mixed, rows["observations"][:1])
    boxes, choices, lights = columns(rows["actions"])
    assert min(stats.kstest(each, "uniform").pvalue for each in normal.cdf(boxes).T) > 1e-3
    for each, taken in zip(chances, choices):
        np.testing.assert_allclose(np.bincount(taken) / 4000, each[0], atol=0.03)
    np.testing.assert_allclose(lights.mean(0), switches[0], atol=0.03)
    np.testing.assert_allclose(np.corrcoef([*boxes.T, *choices, *lights.T]), np.eye(10), atol=0.06)


@pytest.mark.slow
def test_the_data_depends_neither_on_the_workers_nor_on_the_calls(mixed):
    with pool_of(MIXED, mixed) as pool:
        whole = pool.collect(600)
    with pool_of(MIXED, mixed, backend="auto", num_workers=2) as pool:
        parts = [pool.collect(steps) for steps in (1, 2, 77, 520)]
        assert pool.engine == "litert"
    found = map_nested(lambda *each: np.concatenate(each), *[[part.actions, part.extras] for part in parts])
    assert_same(found, [whole.actions, whole.extras])


@pytest.mark.slow
def test_every_form_takes_the_likeliest_action(mixed, tmp_path):
    with pool_of(MIXED, mixed) as pool:
        observations = pool.collect(20).flatten()["observations"] * 3 - 3
        sampled = pool.episodes(1, seed=1)[0]
        mixed.save(tmp_path / "policy.zip")
        pool.policy = loaded = nbr.load_policy(tmp_path / "policy.zip")
        again = pool.episodes(1, seed=1)[0]
    assert_same([again.actions, again.extras], [sampled.actions, sampled.extras])
    normal, chances, switches = scipy_parts(mixed, observations)
    for actions in (mixed(observations, deterministic=True), loaded(observations, deterministic=True)):
        boxes, choices, lights = columns(actions)
        np.testing.assert_allclose(boxes, np.clip(normal.mean(), -1, 1), atol=1e-5)
        assert_same([choices, lights], [[each.argmax(1) for each in chances], switches > 0.5])
    exported = map_nested(np.asarray, mixed.to_keras()(observations))
    map_nested(functools.partial(np.testing.assert_allclose, atol=1e-5, strict=True), actions, exported)
    assert MIXED.contains(mixed(observations[0]))
    with pytest.raises(ValueError, match="mask= is for"):
        mixed(observations[0], mask=np.ones(15))

    restored = nbr.Hybrid(mixed.net)
    restored.load(tmp_path / "policy.zip")
    assert restored.critic is mixed.net and restored.log_std.tolist() == LOG_STD.tolist()


@pytest.mark.slow
def test_a_softmax_and_a_sigmoid_are_read_as_chances_and_a_logit_may_be_minus_infinity():
    space = spaces.Tuple([spaces.Discrete(3), SWITCHES, spaces.Discrete(3), spaces.MultiBinary(2)])
    ban = np.float32([-np.inf, 0, 0])
    net = network(lambda out: [out(3, "softmax"), out(3, "sigmoid"), out(3) + ban, out(2) + ban[:2]])
    head = nbr.Hybrid(net)
    with pool_of(space, head, spread=0.0) as pool:
        rows = pool.collect(500).flatten()
    chances, switches, _, _ = net(rows["observations"][:1])
    np.testing.assert_allclose(np.bincount(rows["actions"][0]) / 2000, chances[0], atol=0.04)
    np.testing.assert_allclose(rows["actions"][1].mean(0), switches[0], atol=0.04)
    assert set(rows["actions"][2]) == {1, 2} and not rows["actions"][3][:, 0].any()
    np.testing.assert_allclose(head.log_prob(rows["observations"], rows["actions"]), rows["log_probs"], atol=1e-4)
    assert np.isfinite(head.entropy(rows["observations"])).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("outputs", "log_std", "words"),
    [
        (lambda out: [out(2, name="one"), out(2, name="two")], 0, r"\['one', 'two'\] fit .*'gear'.*'push'.*more than"),
        (lambda out: {"gear": out(2), "pull": out(2)}, 0, r"keys \['gear', 'pull'\], but .*'push'"),
        (lambda out: {"gear": out(3), "push": out(2)}, 0, r"'gear' has shape \(None, 3\).*needs \(None, 2\)"),
        (lambda out: out(4), 0, r"an output for each part: \(None, 2\) for action\['gear'\]"),
        (lambda out: {"gear": out(2, "sigmoid"), "push": out(2)}, 0, "'gear' could be probabilities or logits"),
        (lambda out: {"gear": out(2, "sigmoid") * 0.9, "push": out(2)}, 0, "'gear' could be probabilities or logits"),
        (lambda out: {"gear": out(2), "push": out(4)}, 0, "only the mean, and the head's log_std="),
        (lambda out: {"gear": out(2), "push": out(2), "log_std": out(2)}, 0, "Leave the others out.*only the mean"),
        (lambda out: {"gear": out(2), "push": out(2)}, [0, 0, 0], r"one number or have shape \(2,\)"),
    ],
)
def test_a_network_that_leaves_doubt_is_refused_by_name(outputs, log_std, words):
    head = nbr.Hybrid(network(outputs), log_std)
    head.observation_space = Acts.observation_space
    head.action_space = spaces.Dict(gear=spaces.Discrete(2), push=spaces.Box(-1, 1, (2,)))
    with pytest.raises(ValueError, match=words):
        head.entropy(np.zeros((1, 2)))


def with_spaces(head, action_space):
    head.observation_space = Acts.observation_space
    head.action_space = action_space
    return head


@pytest.mark.slow
def test_a_sigmoid_that_was_changed_is_not_taken_for_logits():
    from keras import ops

    for outputs in (
        lambda out: ops.clip(out(3, "sigmoid"), 0.01, 0.99),
        lambda out: out(3, "sigmoid") * np.float32([1, 0, 1]),
        lambda out: 1 - out(3, "sigmoid"),
        lambda out: out(3, "hard_sigmoid"),
    ):
        with pytest.raises(ValueError, match="could be probabilities or logits"):
            with_spaces(nbr.Hybrid(network(outputs)), SWITCHES)([0, 0])
    gated = network(lambda out: out(3) * out(3, "sigmoid"))
    chance = with_spaces(nbr.Hybrid(gated), SWITCHES).log_prob(np.ones((1, 2)), np.ones((1, 3)))
    np.testing.assert_allclose(chance, special.log_expit(gated(np.ones((1, 2)))).sum(1), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "space", "names"),
    [
        ("Hybrid", spaces.Dict(left=spaces.Box(-1, 1), right=spaces.MultiBinary(1)), ["left", "right"]),
        ("Gaussian", spaces.Box(-1, 1), ["mean", "log_std"]),
        ("Gaussian", spaces.Box(-1, 1), ["mean", "value"]),
    ],
)
def test_a_file_is_not_loaded_into_outputs_of_another_order(kind, space, names, tmp_path):
    def head_with(names):
        return with_spaces(getattr(nbr, kind)(network(lambda out: [out(1, name=name) for name in names])), space)

    saved = head_with(names)
    saved.set_flat(np.arange(6))
    saved.save(tmp_path / "policy.zip")
    swapped = head_with(names[::-1])
    before = swapped.get_flat()
    with pytest.raises(ValueError, match=rf"outputs \['{names[1]}', '{names[0]}'\] are in another order"):
        swapped.load(tmp_path / "policy.zip")
    assert_same(swapped.get_flat(), before)
    saved.load(tmp_path / "policy.zip")


def test_switches_need_no_tensorflow_network_and_a_search_scores_them():
    head = nbr.Hybrid(nbr.NumpyMLP([2, 3], seed=0))
    with pool_of(SWITCHES, head) as pool:
        rows = pool.collect(10).flatten()
        assert len(nbr.learn.cem(pool, generations=1, population=4, progress=False)) == 1
    assert rows["actions"].dtype == np.int8
    chances = special.expit(nbr.NumpyMLP([2, 3], seed=0)(rows["observations"]))
    np.testing.assert_allclose(rows["log_probs"], stats.bernoulli(chances).logpmf(rows["actions"]).sum(1), atol=1e-5)


@pytest.mark.parametrize("space", [spaces.Box(0, 5, (3,), int), spaces.Tuple([SWITCHES, spaces.Text(3)])])
def test_a_part_that_cannot_be_sampled_is_refused(space):
    with pytest.raises(ValueError, match="Hybrid is for actions whose parts are .*function as the policy"):
        pool_of(space, nbr.Hybrid(nbr.NumpyMLP([2, 3])))


class Copy(gym.Env):
    """One step, which pays 1 for each discrete part that matches the observation's signs, less the Box's error."""

    observation_space = spaces.Box(-1, 1, (2,))
    action_space = spaces.Dict(side=spaces.Discrete(2), flag=spaces.MultiBinary(1), push=spaces.Box(-1, 1, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.choice(np.float32([-0.5, 0.5]), 2)
        return self.goal, {}

    def step(self, action):
        matches = int(action["side"] == (self.goal[0] > 0)) + int(action["flag"][0] == (self.goal[1] > 0))
        return self.goal, matches - float(action["push"][0] - self.goal[0]) ** 2, True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("learner", "settings"), [("ppo", {"learning_rate": 0.05}), ("trpo", {"max_kl": 0.1})])
def test_a_learner_trains_every_part_and_a_checkpoint_brings_them_back(learner, settings, tmp_path):
    def train(first="push", last="flag"):
        head = nbr.Hybrid(network(lambda out: [out(1, name=first), out(2, name="side"), out(1, name=last)]))
        head.normalize = nbr.RunningNorm()
        options = {"total_steps": 3072, "batch_size": 256, "jit_compile": False, "progress": False} | settings
        with nbr.RolloutPool(Copy, head, seed=0, backend="inline") as pool:
            return head, getattr(nbr.learn, learner)(pool, checkpoint=tmp_path, **options)

    head, history = train()
    assert history[0]["mean_return"] < 1 and history[-1]["mean_return"] > 1.7
    assert head.log_std.numpy().item() < -0.5
    restored, _ = train()
    assert_same([restored.get_flat(), np.asarray(restored.log_std)], [head.get_flat(), np.asarray(head.log_std)])
    with pytest.raises(ValueError, match="are in another order"):
        train("flag", "push")


@pytest.mark.slow
def test_a_recurrent_network_s_log_probs_are_those_that_the_workers_found():
    import keras

    x, state = keras.Input((2,)), keras.Input((3,))
    memory = keras.layers.Dense(3, "tanh")(keras.layers.Concatenate()([x, state]))
    parts = {name: keras.layers.Dense(width)(memory) for name, width in (("side", 2), ("push", 1), ("flag", 1))}
    head = nbr.Hybrid(keras.Model([x, state], [parts, memory]), state=np.zeros(3))
    with pool_of(Copy.action_space, head) as pool:
        batch = pool.collect(10)
    found = head.log_prob(batch.observations, batch.actions, batch.extras["state"], first=batch.first)
    np.testing.assert_allclose(found, batch.extras["log_probs"], atol=1e-4)
    action, after = head(batch.observations[0, 0])
    assert len(leaves_of(action)) == 3
    np.testing.assert_allclose(after, batch.extras["state"][1, 0], atol=1e-6)

"""Where a network's inputs or outputs could be read in two ways, the right one is taken, or it is refused."""

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers, ops

import nbrollout as nbr
from nbrollout import learn

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::nbrollout.WorkerWarning")]

PAIR, FREE = spaces.Box(-9, 9, (2,)), spaces.Box(-np.inf, np.inf, (2,))
MASKED = spaces.Dict(x=PAIR, mask=spaces.MultiBinary(3))
CHANCES = np.float32([0.2, 0.6, 0.2])


class Fixed(gym.Env):
    """Shows one observation until its episode ends after `length` steps, and then `last`."""

    def __init__(self, space, observation, actions, length=3, last=None):
        self.observation_space, self.action_space = space, actions
        self.observation, self.length, self.last = observation, length, observation if last is None else last

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.np_random.integers(1, self.length + 1)
        return self.observation, {}

    def step(self, action):
        self.left -= 1
        return self.observation if self.left else self.last, 1.0, not self.left, False, {}


def pool_of(env, policy, **options):
    return nbr.RolloutPool(env, policy, **{"num_envs": 4, "seed": 0, "backend": "inline", **options})


def masked_env(mask=(1, 1, 0), last=None):
    observation = {"x": np.ones(2, "f4"), "mask": np.int8(mask)}
    return Fixed(MASKED, observation, spaces.Discrete(3), last=last and observation | {"mask": np.int8(last)})


def masked_net(finish):
    """Its logits are those of `CHANCES` for the env's observation, and others for other observations."""
    x, mask = keras.Input((2,), name="x"), keras.Input((3,), name="mask")
    dense = layers.Dense(3)
    logits = dense(x)
    dense.set_weights([np.float32([[0.1, -0.2, 0.3], [-0.1, 0.2, -0.3]]), np.log(CHANCES)])
    return keras.Model({"x": x, "mask": mask}, finish(logits, mask))


def renormalized(p):
    return p / ops.sum(p, 1, keepdims=True)


PROBABILITIES = {
    "Softmax(mask=)": lambda logits, mask: layers.Softmax()(logits, mask=mask > 0),
    "times the mask": lambda logits, mask: ops.softmax(logits) * mask,
    "times a constant mask": lambda logits, mask: ops.multiply(np.float32([1, 1, 0]), ops.softmax(logits + 0 * mask)),
    "where": lambda logits, mask: ops.where(mask < 1, 0.0, ops.softmax(logits)),
    "renormalized": lambda logits, mask: renormalized(ops.softmax(logits) * mask),
    "no softmax": lambda logits, mask: renormalized(ops.exp(logits) * mask),
    "exp of log_softmax": lambda logits, mask: ops.exp(ops.log_softmax(logits)) * mask,
}
LOGITS = {
    "-inf": lambda logits, mask: ops.where(mask > 0, logits, -np.inf),
    "-1e9": lambda logits, mask: logits - 1e9 * (1 - mask),
    "log of softmax": lambda logits, mask: ops.log(ops.softmax(logits) * mask),
}


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("form", [*PROBABILITIES, *LOGITS])
def test_a_masked_network_is_played_with_its_own_chances(form, wrapped):
    net = masked_net((PROBABILITIES | LOGITS)[form])
    head = nbr.Categorical(tf.function(lambda parts: net(parts)) if wrapped else net)
    batch = pool_of(masked_env(), head).collect(500)
    np.testing.assert_allclose(np.bincount(batch.actions.ravel(), minlength=3) / 2000, [0.25, 0.75, 0], atol=0.04)
    assert batch.actions.max() == 1
    for log_probs in (batch.extras["log_probs"], head.log_prob(batch.observations, batch.actions)):
        np.testing.assert_allclose(np.exp(log_probs), np.where(batch.actions, 0.75, 0.25), atol=1e-5)


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits, mask: renormalized(ops.softplus(logits)) * mask,
        lambda logits, mask: ops.clip(ops.softmax(logits) * mask, 1e-8, 1),
        lambda logits, mask: ops.sigmoid(logits + 0 * mask),
    ],
)
def test_an_output_that_could_be_probabilities_or_logits_is_refused(finish):
    net = masked_net(finish)
    with pytest.raises(ValueError, match=r"could be probabilities or logits.*from_logits=False"):
        pool_of(masked_env(), nbr.Categorical(net))
    for choice in (True, False):
        pool_of(masked_env(), nbr.Categorical(net, from_logits=choice)).collect(1)


@pytest.mark.parametrize(
    "finish",
    [
        lambda logits, mask: 0.9 * ops.softmax(logits + 0 * mask) + 0.1 / 3,
        lambda logits, mask: ops.sparsemax(logits + 0 * mask),
    ],
)
def test_outputs_that_add_up_to_one_are_probabilities(finish):
    head = nbr.Categorical(masked_net(finish))
    batch = pool_of(masked_env(), head).collect(20)
    chances = head.net({key: part[0] for key, part in batch.observations.items()}).numpy()[0]
    frozen = pool_of(masked_env(), head.frozen()).collect(20)
    assert (frozen.actions == batch.actions).all()
    for log_probs in (batch.extras["log_probs"], head.log_prob(batch.observations, batch.actions)):
        np.testing.assert_allclose(np.exp(log_probs), chances[batch.actions], atol=1e-5)


def test_a_table_that_is_filled_with_probabilities_is_read_as_them():
    table = np.zeros((2, 3))
    pool = pool_of(Fixed(spaces.Discrete(2), 1, spaces.Discrete(3)), nbr.Categorical(table))
    np.testing.assert_allclose(np.exp(pool.collect(5).extras["log_probs"]), 1 / 3, rtol=1e-5)
    table[1] = CHANCES
    batch = pool.collect(5)
    np.testing.assert_allclose(np.exp(batch.extras["log_probs"]), CHANCES[batch.actions], rtol=1e-5)


BY_CHANCE = {"kernel_initializer": "zeros", "bias_initializer": keras.initializers.Constant([0.0, 1.0])}


@pytest.mark.parametrize(
    "last", [BY_CHANCE, {"kernel_initializer": "zeros"}, {"activation": "relu"}, {"activation": "silu"}]
)
def test_ordinary_logits_are_read_as_logits(last):
    net = keras.Sequential([keras.Input((4,)), layers.Dense(4, "softmax"), layers.Dense(2, **last)])
    batch = pool_of("CartPole-v1", nbr.Categorical(net)).collect(1)
    expected = ops.log_softmax(net(batch.observations[0])).numpy()[range(4), batch.actions[0]]
    np.testing.assert_allclose(batch.extras["log_probs"][0], expected, atol=1e-5)


def test_epsilon_greedy_explores_only_among_the_actions_that_are_not_ruled_out():
    head = nbr.EpsilonGreedy(masked_net(LOGITS["-inf"]), 0.5)
    batch = pool_of(masked_env((0, 1, 1)), head).collect(500)
    np.testing.assert_allclose(np.bincount(batch.actions.ravel()) / 2000, [0, 0.75, 0.25], atol=0.04)
    assert batch.actions.min() == 1
    for log_probs in (batch.extras["log_probs"], head.log_prob(batch.observations, batch.actions)):
        np.testing.assert_allclose(np.exp(log_probs), np.where(batch.actions == 1, 0.75, 0.25), atol=1e-5)


HEADS = {
    "logits": lambda: nbr.Categorical(masked_net(LOGITS["-inf"])),
    "probabilities": lambda: nbr.Categorical(masked_net(PROBABILITIES["Softmax(mask=)"])),
    "zero over zero": lambda: nbr.Categorical(masked_net(PROBABILITIES["renormalized"])),
    "epsilon": lambda: nbr.EpsilonGreedy(masked_net(LOGITS["-inf"]), 0.5),
    "deterministic": lambda: nbr.Deterministic(masked_net(LOGITS["-inf"])),
}


@pytest.mark.parametrize("head", HEADS)
def test_a_mask_that_allows_nothing_is_named_unless_the_episode_is_over(head):
    pool = pool_of([masked_env(), masked_env((0, 0, 0))], HEADS[head](), num_envs=2)
    for call in (lambda: pool.collect(1), lambda: pool.episodes(2), lambda: pool.episodes(2, deterministic=True)):
        with pytest.raises(nbr.WorkerError, match="mask"):
            call()

    def board():
        return masked_env((0, 1, 0), last=(0, 0, 0))

    for env in (board, nbr.Batched(lambda n: gym.vector.SyncVectorEnv([board] * n))):
        pool = pool_of(env, HEADS[head]())
        assert (pool.collect(20).actions == 1).all()
        assert all((episode.actions == 1).all() for episode in pool.episodes(20))


def keyed_env(**values):
    def nested(make, value):
        return {key: nested(make, part) for key, part in value.items()} if isinstance(value, dict) else make(value)

    def space_of(value):
        if isinstance(value, dict):
            return spaces.Dict({key: space_of(part) for key, part in value.items()})
        return spaces.Text(8) if isinstance(value, str) else spaces.Box(-9, 9, np.shape(value))

    observation = nested(lambda value: value if isinstance(value, str) else np.float32(value), values)
    return Fixed(space_of(values), observation, FREE)


def difference(inputs):
    first, second = keras.tree.flatten(inputs)
    return keras.Model(inputs, first - second)


@pytest.mark.parametrize(
    ("names", "expected"),
    [(("position", "target"), -4), (("target", "position"), 4), ((None, "goal"), -4), (("position", "goal"), -4)],
)
def test_an_input_that_is_named_after_a_key_gets_that_key(names, expected):
    net = difference([keras.Input((2,), name=name) for name in names])
    assert (pool_of(keyed_env(position=[1, 1], goal=[5, 5]), net).collect(1).actions == expected).all()


def test_nested_keys_are_matched_by_their_whole_path():
    env = keyed_env(me={"position": [1, 1]}, you={"position": [5, 5]})
    by_name = difference([keras.Input((2,), name=name) for name in ("you_position", "me_position")])
    you, me = keras.Input((2,)), keras.Input((2,))
    for net in (by_name, keras.Model({"you": {"position": you}, "me": {"position": me}}, you - me)):
        assert (pool_of(env, net).collect(1).actions == 4).all()


def test_a_named_input_gets_its_key_also_after_the_state():
    state, x = keras.Input((2,)), keras.Input((2,), name="x")
    head = nbr.Deterministic(keras.Model([state, x], [x - state, state]), state=np.full(2, 3))
    assert (pool_of(keyed_env(x=[1, 1]), head).collect(1).actions == -2).all()


def test_inputs_that_fit_the_keys_in_two_ways_are_refused_unless_their_names_tell():
    env = keyed_env(position=[1, 1], goal=[5, 5])
    with pytest.raises(ValueError, match=r"'here' fits observation\['goal'\] and observation\['position'\]"):
        pool_of(env, difference([keras.Input((2,), name=name) for name in ("here", "there")]))
    net = difference([keras.Input((2,), name=name) for name in ("position_input", "other")])
    assert (pool_of(env, net).collect(1).actions == -4).all()


@pytest.mark.parametrize("env", [keyed_env(a=[1, 1], b=[5]), keyed_env(b=[1, 1], a=[5])])
def test_unnamed_inputs_get_the_keys_whose_shapes_fit(env):
    net = difference([keras.Input((2,)), keras.Input((1,))])
    assert (pool_of(env, net).collect(1).actions == -4).all()


def test_a_state_that_is_a_dict_goes_to_its_keys():
    x, fast, slow = (keras.Input((2,)) for _ in range(3))
    net = keras.Model([x, {"slow": slow, "fast": fast}], [x * fast - slow, {"fast": fast + 10, "slow": slow + 1}])
    head = nbr.Deterministic(net, state={"fast": np.full(2, 5), "slow": np.ones(2)})
    assert (pool_of(Fixed(PAIR, np.ones(2, "f4"), FREE), head).collect(1).actions == 4).all()
    head.state = {"slow": np.ones(2), "fast": np.full(2, 5)}
    with pytest.raises(ValueError, match="keys in the order of state="):
        head(np.ones(2))


class Driver(keras.Model):
    def call(self, x):
        return {"wheels": {"right": {"speed": 4 * x}, "left": {"speed": 3 * x}}, "steer": 2 * x}


def driver():
    x = keras.Input((2,))
    return keras.Model(x, Driver().call(x))


@pytest.mark.parametrize(("make", "engine"), [(driver, "litert"), (driver, "tensorflow"), (Driver, "litert")])
def test_a_dict_of_outputs_goes_to_the_keys_in_any_order(make, engine, tmp_path):
    wheels = spaces.Dict(left=spaces.Dict(speed=FREE), right=spaces.Dict(speed=FREE))
    env, head = Fixed(PAIR, np.ones(2, "f4"), spaces.Dict(steer=FREE, wheels=wheels)), nbr.Deterministic(make())
    found = [pool_of(env, head, engine=engine).collect(1).actions]
    head.save(tmp_path / "policy.zip")
    found += [each(np.ones((1, 2))) for each in (head, nbr.load_policy(tmp_path / "policy.zip"), head.to_keras())]
    for actions in found:
        parts = actions["steer"], actions["wheels"]["left"]["speed"], actions["wheels"]["right"]["speed"]
        assert [np.unique(part).tolist() for part in parts] == [[2], [3], [4]]


def test_outputs_that_fit_the_keys_in_two_ways_or_have_other_keys_are_refused():
    env, x = Fixed(PAIR, np.ones(2, "f4"), spaces.Dict({"steer": FREE, "gas": FREE})), keras.Input((2,))
    with pytest.raises(ValueError, match="in more than one way"):
        pool_of(env, keras.Model(x, [2 * x, 3 * x]))
    with pytest.raises(ValueError, match=r"keys \['steer', 'brake'\]"):
        pool_of(env, keras.Model(x, {"steer": 2 * x, "brake": 3 * x}))


def test_an_output_that_is_named_after_a_key_gives_that_key():
    x = keras.Input((2,))
    net = keras.Model(x, [layers.Rescaling(2, name="steer")(x), layers.Rescaling(3, name="gas")(x)])
    actions = pool_of(Fixed(PAIR, np.ones(2, "f4"), spaces.Dict({"gas": FREE, "steer": FREE})), net).collect(1).actions
    assert (actions["steer"] == 2).all() and (actions["gas"] == 3).all()


class TakesImage(keras.Model):
    def call(self, observation):
        return 2 * observation["image"]


def test_text_that_the_network_does_not_take_is_left_out():
    env, x = keyed_env(image=[1, 1], mission="go", extra=[0]), keras.Input((2,), name="image")
    for net in (keras.Model({"image": x}, 2 * x), keras.Sequential([x, layers.Rescaling(2)]), TakesImage()):
        batch = pool_of(env, net).collect(2)
        assert (batch.actions == 2).all() and (batch.observations["mission"] == "go").all()
    assert (pool_of(env, keras.Sequential([keras.Input((2,)), layers.Rescaling(2)])).collect(1).actions == 2).all()
    with pytest.raises(ValueError, match=r"observation\['mission'\], because Text.* has no fixed shape"):
        pool_of(env, keras.Sequential([keras.Input((2,), name="mission"), layers.Rescaling(2)]))


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_default_critics_leave_text_out(name):
    env = keyed_env(image=[1, 1], mission="go", extra=[0, 0])
    env.action_space = PAIR
    net = keras.Sequential([keras.Input((2,), name="image"), layers.Dense(2)])
    head = nbr.SquashedGaussian(net, normalize=nbr.RunningNorm())
    before = head.get_flat()
    history = getattr(learn, name)(pool_of(env, head), total_steps=64, batch_size=32, minibatch_size=8, progress=False)
    assert np.isfinite(history["policy_loss"]).all() and (head.get_flat() != before).any()


def two_outputs(first=None, second=None, activation=None):
    x = keras.Input((3,))
    return keras.Model(x, [layers.Dense(1, name=first)(x), layers.Dense(1, activation, name=second)(x)])


class ActorCritic(keras.Model):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = layers.Dense(1), layers.Dense(1)

    def call(self, x):
        return self.actor(x), self.critic(x)


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: nbr.Gaussian(two_outputs(), log_std=0.0), "given log_std, but .*its second output"),
        (lambda: nbr.Gaussian(keras.Sequential([keras.Input((3,)), layers.Dense(2)]), -1), "given log_std.*half"),
        (lambda: nbr.Gaussian(two_outputs("mean", "my_value_guess")), "suggests a value.*critic="),
        (lambda: nbr.Gaussian(two_outputs("mu", "sigma")), "Return the logarithm"),
        (lambda: nbr.Gaussian(two_outputs(activation="softplus")), "ends in Softplus"),
    ],
)
def test_a_second_output_that_may_not_be_the_log_std_is_refused(make, text):
    with pytest.raises(ValueError, match=text):
        pool_of("Pendulum-v1", make()).collect(1)


def normal_log_probs(actions, mean, log_std):
    return (-0.5 * ((actions - mean) / np.exp(log_std)) ** 2 - log_std - 0.5 * np.log(2 * np.pi))[..., 0]


@pytest.mark.parametrize(
    ("make", "mean_at"),
    [(lambda: two_outputs("mean", "value"), 0), (lambda: two_outputs("value", "mean"), 1), (ActorCritic, 0)],
)
def test_an_output_that_is_named_for_a_value_is_the_value(make, mean_at):
    head = nbr.Gaussian(make(), log_std=-1.0)
    batch = pool_of("Pendulum-v1", head).collect(1)
    outputs = [each.numpy() for each in head.net(batch.observations[0])]
    expected = normal_log_probs(batch.actions, outputs[mean_at], -1.0)
    for log_probs in (batch.extras["log_probs"], head.log_prob(batch.observations, batch.actions)):
        np.testing.assert_allclose(log_probs, expected, atol=1e-4)
    for values in (batch.extras["values"], head.value(batch.observations)):
        np.testing.assert_allclose(values, outputs[1 - mean_at].T, atol=1e-5)

    head.critic = nbr.NumpyMLP([3, 1], seed=0)
    for policy in (head, head.frozen()):
        batch = pool_of("Pendulum-v1", policy).collect(1)
        np.testing.assert_allclose(batch.extras["values"], head.critic(batch.observations[0]).T, atol=1e-5)


def test_a_log_std_that_comes_before_the_mean_is_known_by_its_name():
    head = nbr.Gaussian(two_outputs("log_std", "mean"))
    batch = pool_of("Pendulum-v1", head).collect(1)
    log_std, mean = (each.numpy() for each in head.net(batch.observations[0]))
    for log_probs in (batch.extras["log_probs"], head.log_prob(batch.observations, batch.actions)):
        np.testing.assert_allclose(log_probs, normal_log_probs(batch.actions, mean, log_std), atol=1e-4)
    for action in (head.frozen()(batch.observations[0], deterministic=True), head.to_keras()(batch.observations[0])):
        np.testing.assert_allclose(action, mean.clip(-2, 2), atol=1e-5)


def test_a_log_std_that_would_be_assigned_in_vain_is_refused():
    pool = pool_of("Pendulum-v1", nbr.Gaussian(two_outputs("mean", "log_std")))
    pool.collect(1)
    pool.policy.log_std = -1.0
    with pytest.raises(ValueError, match="Leave log_std out"):
        pool.collect(1)


def test_a_function_that_passes_arrays_to_torch_is_told_what_to_do():
    torch = pytest.importorskip("torch")
    net = torch.nn.Linear(4, 2)
    for policy in (nbr.Unbatched(net), lambda observations: net(observations).argmax(1)):
        with pytest.raises(nbr.WorkerError, match=r"NumPy arrays.*torch\.as_tensor") as caught:
            pool_of("CartPole-v1", policy, num_envs=3).collect(1)
        assert "pass nbr.Unbatched" not in str(caught.value)
    pool = pool_of("CartPole-v1", lambda rows: net(torch.as_tensor(rows, dtype=torch.float32)).argmax(1).numpy())
    assert pool.collect(2).actions.shape == (2, 4)

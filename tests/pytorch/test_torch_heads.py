"""A module in each head, with each option and kind of space. Its losses are held to `torch.distributions`."""

import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from torch_cases import Net, assert_sampled_from, mlp, nn, pool_of, rows, sampling, torch

import nbrollout as nbr

pytestmark = pytest.mark.slow
VECTOR = spaces.Box(-3, 9, (4,))
BOX = spaces.Box(-2, 2, (2,))
distributions = torch.distributions


def same_gradients(ours, plain, parameters):
    torch.testing.assert_close(ours, plain, rtol=1e-3, atol=1e-4)
    found = [torch.autograd.grad(each.sum(), parameters, retain_graph=True) for each in (ours, plain)]
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["logits", "softmax", "gaussian", "own log_std", "squashed", "hybrid"])
def test_losses_are_those_of_torch_distributions_and_of_the_workers(name):
    body = mlp()
    log_std = nn.Parameter(torch.tensor([-0.5, 0.2]))
    squash = [distributions.TanhTransform(), distributions.AffineTransform(0, 2)]

    def normal(output):
        return distributions.Independent(distributions.Normal(output, log_std.exp()), 1)

    def categorical(output):
        return distributions.Categorical(logits=output)

    with_log_std = Net(lambda self, x: (self.body(x), self.log_std), body=body, log_std=log_std)
    policy, space, plain = {
        "logits": (nbr.Categorical(body), spaces.Discrete(2), categorical),
        "softmax": (nbr.Categorical(nn.Sequential(body, nn.Softmax(-1))), spaces.Discrete(2), categorical),
        "gaussian": (nbr.Gaussian(body, log_std), BOX, normal),
        "own log_std": (nbr.Gaussian(with_log_std), BOX, normal),
        "squashed": (
            nbr.SquashedGaussian(body, log_std),
            BOX,
            lambda output: distributions.TransformedDistribution(normal(output), squash),
        ),
        "hybrid": (
            nbr.Hybrid(body),
            spaces.MultiBinary(2),
            lambda output: distributions.Independent(distributions.Bernoulli(logits=output), 1),
        ),
    }[name]
    policy.critic = mlp(4, 1)
    policy.normalize = nbr.RunningNorm()
    with pool_of(sampling(VECTOR, space), policy, engine="onnx") as pool:
        policy.normalize.update(pool.collect(6))
        batch = pool.collect(6)
    scaled = torch.tensor((batch.observations - policy.normalize.mean) / np.sqrt(policy.normalize.var)).float()
    expected = plain(body(scaled))
    parameters = [*body.parameters(), *([log_std] if space is BOX else [])]
    log_probs = policy.log_prob(batch.observations, batch.actions)
    same_gradients(log_probs, expected.log_prob(torch.tensor(batch.actions).float()), parameters)
    np.testing.assert_allclose(log_probs.detach(), batch.extras["log_probs"], atol=1e-4)
    same_gradients(policy.value(batch.observations), policy.critic(scaled)[..., 0], list(policy.critic.parameters()))
    if name != "squashed":
        torch.testing.assert_close(policy.entropy(torch.tensor(batch.observations)), expected.entropy())
    own = policy.distribution(batch.observations)
    assert own.kl(own).abs().max() < 1e-6


class ByName(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 3)
        self.body = mlp(4, 3)

    def forward(self, position, room, action_mask):
        return (self.body(position) + self.embedding(room[:, 0])).masked_fill(~action_mask, -1e9)


def test_a_dict_goes_by_name_with_a_mask_and_normalize_leaves_indices_alone():
    parts = {"action_mask": spaces.MultiBinary(3), "position": VECTOR, "room": spaces.Box(0, 6, (1,), np.int32)}

    class Legal(sampling(spaces.Dict(parts), spaces.Discrete(3))):
        def observe(self):
            observation = super().observe()
            observation["action_mask"][1] = 1
            return observation

    net = ByName()
    policy = nbr.EpsilonGreedy(net, 0.0, mask="action_mask", normalize=nbr.RunningNorm())
    with pool_of(Legal, policy, engine="onnx") as pool:
        policy.normalize.update(pool.collect(9))
        observations = pool.collect(9).observations
    mean, var = policy.normalize.mean["position"], policy.normalize.var["position"]
    scaled = torch.tensor((observations["position"] - mean) / np.sqrt(var)).float()
    assert scaled.mean().abs() < 1
    expected = net(scaled.flatten(0, 1), rows(observations["room"]), rows(observations["action_mask"]).bool())
    values = policy.action_values(observations).flatten(0, 1)
    torch.testing.assert_close(values.clamp(min=-1e9), expected)
    assert values.requires_grad
    assert policy(observations, deterministic=True).ravel().tolist() == expected.argmax(1).tolist()


def test_a_standard_deviation_is_not_taken_for_its_logarithm():
    for spread in (lambda y: nn.functional.softplus(y) + 1e-5, lambda y: 0.1 + 0.9 * y.sigmoid()):
        net = Net(lambda self, x, spread=spread: (self.body(x), spread(self.body(x))), body=mlp())
        with pytest.raises(ValueError, match="would be read as the log of the standard deviation"):
            pool_of(sampling(VECTOR, BOX), nbr.Gaussian(net), engine="torch")


def test_candidates_whose_log_std_would_be_ignored_are_refused():
    net = Net(lambda self, x: self.body(x), body=mlp(), log_std=nn.Parameter(torch.zeros(2)))
    policy = nbr.Gaussian(net, net.log_std)
    with pool_of(sampling(VECTOR, BOX), policy, engine="torch") as pool, pytest.raises(ValueError, match="own weights"):
        pool.evaluate([policy.get_flat()])


def test_what_is_no_usable_module_is_told_what_to_pass():
    agent = nn.ModuleDict({"actor": mlp(), "critic": mlp(4, 1)})
    with pytest.raises(TypeError, match=r"has no forward.*\(actor, critic\)"):
        pool_of("CartPole-v1", nbr.Categorical(agent))
    with pytest.raises(TypeError, match="critic is the method forward"):
        nbr.Categorical(agent.actor, critic=agent.critic.forward)
    with pytest.raises(TypeError, match="TorchScript"):
        pool_of("CartPole-v1", nbr.Categorical(torch.jit.script(mlp())))


def test_ids_in_floats_are_not_scaled():
    net = Net(lambda self, x: self.table(x[:, 0].long()), table=nn.Embedding(10, 2))
    policy = nbr.Categorical(net, normalize=nbr.RunningNorm())
    with pool_of(sampling(spaces.Box(0, 9, (1,))), policy, engine="torch") as pool:
        policy.normalize.update(pool.collect(9))
        batch = pool.collect(9)
    assert_sampled_from(batch, net(rows(batch.observations)))


def by_type(self, x):
    return self.body(x / 255 if x.dtype == torch.uint8 else x)


def in_place(self, x):
    x /= 255
    return self.body(x)


@pytest.mark.parametrize(
    ("space", "make", "given"),
    [
        (spaces.Discrete(19), lambda: nn.Embedding(19, 2), lambda x: x),
        (spaces.Discrete(19), lambda: mlp(19), lambda x: nn.functional.one_hot(x, 19).float()),
        (spaces.Box(0, 255, (4,), np.uint8), lambda: Net(by_type, body=mlp()), lambda x: x),
        (VECTOR, lambda: mlp().double(), lambda x: x.double()),
        (VECTOR, lambda: nn.LazyLinear(2), lambda x: x),
        (VECTOR, lambda: Net(in_place, body=mlp()), lambda x: x),
    ],
)
def test_a_module_gets_observations_in_the_form_that_it_takes(space, make, given):
    net = make()
    with pool_of(sampling(space), nbr.Categorical(net), engine="onnx") as pool:
        batch = pool.collect(6)
        np.testing.assert_array_equal(batch.observations[1], batch.next_observations[0])
    assert_sampled_from(batch, net(given(rows(batch.observations))))


def test_evaluate_scores_each_candidate_as_its_own_episodes_and_inspect_shows_the_module():
    policy = nbr.Categorical(mlp())
    policy.net[0].bias.requires_grad = False
    candidates = np.random.default_rng(0).normal(size=(4, len(policy.get_flat())))
    with pool_of("CartPole-v1", policy) as pool:
        scores = pool.evaluate(candidates, episodes=2, seed=1, deterministic=True)
        for candidate, score in zip(candidates, scores):
            policy.set_flat(candidate)
            episodes = pool.episodes(2, seed=1, deterministic=True)
            assert episodes.returns.mean() == score
    assert len(set(scores)) > 1
    chances = policy.net(torch.tensor(episodes[0].observations[0])).softmax(0).detach()
    np.testing.assert_allclose(policy.probabilities(episodes[0].observations[0]), chances, atol=1e-6)
    assert f"{chances[0]:.1%}" in episodes[0].inspect(policy)._repr_html_()


KERAS_ON_TORCH = """
import os; os.environ["KERAS_BACKEND"] = "torch"
import keras, numpy as np, pytest, torch, nbrollout as nbr
layers = keras.layers
net = keras.Sequential([keras.Input((4,)), layers.Dense(8, "tanh"), layers.Dropout(0.5), layers.Dense(2, "softmax")])
policy = nbr.Categorical(net)
pool = nbr.RolloutPool("CartPole-v1", policy, num_envs=2, engine="onnx", backend="inline")
optimizer = torch.optim.SGD(net.parameters(), 1.0)
torch.export.export = None
for _ in range(2):
    batch = pool.collect(5)
    chances = net(batch.observations.reshape(-1, 4))[range(10), batch.actions.ravel()]
    np.testing.assert_allclose(batch.extras["log_probs"].ravel(), chances.log().detach(), atol=1e-5)
    policy.log_prob(batch.observations, batch.actions).mean().backward()
    optimizer.step()
nbr.learn.cem(pool, generations=1, population=4, progress=False)
with pytest.raises(TypeError, match="written in TensorFlow"):
    nbr.learn.ppo(pool, total_steps=10)
"""


def test_keras_on_the_torch_backend_is_a_module_too():
    script = subprocess.run([sys.executable, "-c", KERAS_ON_TORCH], capture_output=True, text=True, timeout=100)
    assert script.returncode == 0, script.stderr

"""Workers follow a module, which stays as its owner has it."""

import copy
import random
import sys
import warnings

import gymnasium as gym
import numpy as np
import pytest
from torch_cases import Net, assert_sampled_from, mlp, nn, pool_of, rows, torch

import nbrollout as nbr

pytestmark = pytest.mark.slow
GAIN = [1.0]


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 8)
        self.norm = nn.BatchNorm1d(8)
        self.dropout = nn.Dropout(0.5)
        self.activation = nn.Tanh()
        self.out = nn.Linear(8, 2)
        self.register_buffer("shift", torch.zeros(2), persistent=False)
        self.temperature = 1.0
        self.scale = torch.ones(2)
        self.in_a_list = [self.body.bias]

    def forward(self, x):
        self.features = self.dropout(self.activation(self.norm(self.body(x)))) + self.in_a_list[0]
        return (self.out(self.features) + self.shift) * self.scale * GAIN[0] / self.temperature


def step(net):
    optimizer = torch.optim.SGD(net.parameters(), 1.0)
    net(torch.randn(16, 4))[:, 0].mean().backward()
    optimizer.step()


def edit(net):
    with torch.no_grad():
        net.out.bias[0] += 1


NEW_NUMBERS = [
    step,
    edit,
    lambda net: net.load_state_dict(Everything().state_dict()),
    lambda net: net.out.weight.data.mul_(3),
    lambda net: setattr(net.out.weight, "data", torch.randn(2, 8)),
    lambda net: net.shift.copy_(torch.tensor([1.0, -1.0])),
    lambda net: setattr(net, "shift", torch.tensor([2.0, 0.0])),
    lambda net: net.norm.running_mean.add_(1),
    lambda net: setattr(net, "out", nn.Linear(8, 2)),
]
NEW_ARITHMETIC = [
    lambda net: setattr(net, "temperature", 0.25),
    lambda net: net.scale.mul_(torch.tensor([0.5, 2.0])),
    lambda net: GAIN.__setitem__(0, 0.3),
    lambda net: setattr(net, "activation", nn.ReLU()),
    lambda net: net.out.register_forward_hook(lambda layer, inputs, output: -output),
]


def at_inference(net, observations):
    was_training = net.training
    result = net.eval()(rows(observations)).detach()
    net.train(was_training)
    return result


@pytest.mark.parametrize("engine", ["onnx", "torch"])
def test_workers_follow_every_change_and_new_numbers_need_no_export(engine, monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "GAIN", [1.0])
    torch.manual_seed(0)
    net = Everything()
    with pool_of("CartPole-v1", nbr.Categorical(net), engine=engine) as pool:
        assert pool.engine == engine
        batch = pool.collect(4)
        exports = []
        export = torch.export.export
        monkeypatch.setattr(torch.export, "export", lambda *args, **kw: exports.append(1) or export(*args, **kw))
        for change in NEW_NUMBERS + NEW_ARITHMETIC:
            before = at_inference(net, batch.observations)
            change(net)
            assert not torch.allclose(before, at_inference(net, batch.observations))
            batch = pool.collect(4)
            assert_sampled_from(batch, at_inference(net, batch.observations))
            assert bool(exports) == (engine == "onnx" and change in NEW_ARITHMETIC)


def test_the_module_keeps_its_modes_gradients_buffers_and_attributes_and_the_generators_stay(tmp_path):
    net = Everything()
    step(net)
    net.dropout.eval()
    features = net.features
    before = copy.deepcopy([net.state_dict(), [each.grad for each in net.parameters()]])
    modes = [layer.training for layer in net.modules()]
    generator = torch.get_rng_state()
    policy = nbr.Categorical(net)
    with pool_of("CartPole-v1", policy) as pool:
        batch = pool.collect(4)
        pool.evaluate(policy.get_flat()[None] + 1, episodes=1)
        policy(batch.observations[0])
        policy.save(tmp_path / "policy.zip")
        policy.load(tmp_path / "policy.zip")
        assert net.features is features
        np.testing.assert_allclose(
            policy.log_prob(batch.observations, batch.actions).detach(), batch.extras["log_probs"], atol=1e-5
        )
    torch.testing.assert_close([net.state_dict(), [each.grad for each in net.parameters()]], before, rtol=0, atol=0)
    assert [layer.training for layer in net.modules()] == modes
    assert torch.equal(torch.get_rng_state(), generator)


def counting(self, x):
    self.calls += 1
    return self.body(x) * (1 if self.calls < 1000 else -1)


def logging_calls(self, x):
    self.log.append(1)
    return self.body(x) * (1 if len(self.log) < 1000 else -1)


def following(self, x):
    self.body.mean += 1
    return self.body(x)


FROZEN_BY_AN_EXPORT = {
    "Python `if`": lambda self, x: self.body(x) if x.abs().max() < 100 else -self.body(x),
    "draws random numbers": lambda self, x: self.body(x) * (-1 if random.random() < 1e-9 else 1),
    "draws random": lambda self, x: self.body(x) + np.random.normal() * 1e-12,
    "draws": lambda self, x: nn.functional.dropout(self.body(x), 0.5),
    "changes self.calls": counting,
    "changes a variable or a list": logging_calls,
    "changes the buffer body.mean": following,
    "export failed": lambda self, x: torch.tensor(np.tanh(self.body(x).detach().numpy())),
}


@pytest.mark.parametrize("reason", FROZEN_BY_AN_EXPORT)
def test_what_an_export_would_freeze_runs_in_pytorch_with_one_warning(reason, capfd):
    net = Net(FROZEN_BY_AN_EXPORT[reason], body=mlp(), calls=0, log=[])
    net.body.register_buffer("mean", torch.zeros(1))
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), num_envs=3, seed=0, backend="inline") as pool,
    ):
        for _ in range(2):
            net.body[2].bias.data[0] += 1
            batch = pool.collect(3)
        assert pool.engine == "torch"
    assert [reason in str(each.message) and each.category is nbr.WorkerWarning for each in caught] == [True]
    assert (net.calls, net.body.mean.item(), capfd.readouterr().err) == (0, 0, "")
    if reason != "draws":
        assert_sampled_from(batch, net(rows(batch.observations)))


def test_a_branch_on_the_size_of_the_batch_is_noticed():
    net = Net(lambda self, x: self.body(x) if len(x) > 1 else -self.body(x), body=mlp())
    with pytest.raises(ValueError, match="ONNX Runtime can't run the network: its result"):
        pool_of("CartPole-v1", nbr.Categorical(net), engine="onnx")


def remembering(self, x):
    self.hidden = self.cell(x, self.hidden)
    return self.hidden


def zeros():
    layer = nn.Linear(4, 2)
    nn.init.zeros_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Net(remembering, cell=nn.GRUCell(4, 2), hidden=None), "keeps self.hidden.*state="),
        (lambda: Net(lambda self, x: self.body(x - x.mean()), body=zeros()), "mixes the rows"),
        (lambda: nn.Sequential(mlp(), nn.Softmax(0)), "mixes the rows"),
        (lambda: Net(lambda self, x: self.body(x)[0], body=nn.LSTM(4, 2)), "mixes the rows"),
        (lambda: mlp(5), r"batch of shape \(None, 4\) of float32.*cannot be multiplied"),
        (lambda: mlp(4, 3), r"needs \(None, 2\)"),
        (lambda: nn.Sequential(mlp(), nn.Sigmoid()), "probabilities or logits"),
        (lambda: Net(lambda self, x: torch.distributions.Categorical(logits=self.b(x)), b=mlp()), "Return its logits"),
    ],
)
def test_a_module_that_would_act_wrongly_is_refused_with_the_cause(make, message):
    with pytest.raises(ValueError, match=message):
        pool_of("CartPole-v1", nbr.Categorical(make()), engine="torch")


def test_processes_import_no_library_that_they_do_not_need_and_give_the_same_data_for_any_number():
    policy = nbr.Categorical(mlp(), critic=mlp(4, 1))
    with pool_of("CartPole-v1", policy, num_envs=5) as here:
        expected = here.collect(40)

    class Telling(gym.Wrapper):
        def imports(self):
            return sorted({"torch", "onnx", "onnxruntime", "tensorflow"} & sys.modules.keys())

    def make():
        return Telling(gym.make("CartPole-v1"))

    with pool_of(make, policy, num_envs=5, num_workers=2, backend="spawn") as pool:
        batch = pool.collect(40)
        assert list(pool.call("imports")) == [["onnxruntime"]] * 5
    for name in ("log_probs", "values", "next_values"):
        np.testing.assert_array_equal(batch.extras[name], expected.extras[name])


def test_a_module_that_draws_noise_repeats_for_a_seed_in_worker_processes():
    net = Net(lambda self, x: self.body(x) + torch.randn(len(x), 2), body=mlp())
    batches = []
    for _ in range(2):
        with pool_of("CartPole-v1", nbr.Categorical(net), engine="torch", backend="spawn", num_workers=1) as pool:
            batches.append(pool.collect(5).extras["log_probs"])
    np.testing.assert_array_equal(*batches)


def test_a_tensor_from_a_device_that_the_worker_lacks_arrives_on_the_cpu(monkeypatch):
    from nbrollout.serialization.reducers.torch_objects import on_device_if_there

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    arrived = on_device_if_there(torch.ones(2), "cuda", True, True)
    assert (type(arrived), arrived.device.type, arrived.requires_grad) == (nn.Parameter, "cpu", True)

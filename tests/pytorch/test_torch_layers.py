"""Holds ONNX Runtime to the module itself, over PyTorch's own layers and over networks that others wrote."""

import numpy as np
import pytest
from gymnasium import spaces
from torch_cases import Net, assert_sampled_from, nn, pool_of, rows, sampling, torch

import nbrollout as nbr

pytestmark = pytest.mark.slow
WIDTH = 12
NEEDS_ARGUMENTS = {"Threshold": (0.1, -2.0), "Softmax": (1,), "Softmin": (1,), "LogSoftmax": (1,)}


def activations():
    # The first two take no vector. The exporter has no RReLU, so a network with one runs in PyTorch.
    names = set(nn.modules.activation.__all__) - {"MultiheadAttention", "Softmax2d", "RReLU"}
    found = {name: getattr(nn, name)(*NEEDS_ARGUMENTS.get(name, ())) for name in sorted(names)}
    return found | {"tanh GELU": nn.GELU("tanh"), "steep Softplus": nn.Softplus(3, 5)}


def functions():
    found = {name: getattr(torch, name) for name in ("abs", "sign", "floor", "round", "sin", "cos", "atan", "erf")}
    found |= {
        "symlog": lambda x: x.sign() * x.abs().log1p(),
        "expm1": lambda x: (-x.abs()).expm1(),
        "asinh": torch.asinh,
        "logsumexp": lambda x: x.logsumexp(1),
        "logaddexp": lambda x: torch.logaddexp(x, -x),
        "normalize": nn.functional.normalize,
        "std": lambda x: x.std(1),
        "clamp": lambda x: x.clamp(-5, 0.5) + x.clamp(min=1) + x.clamp(max=2.5),
        "remainder": lambda x: x % 2,
        "masked_fill": lambda x: x.masked_fill(x < 0, -1e9),
        "cumsum": lambda x: x.abs().cumsum(1),
        "sort": lambda x: x.sort(1).values,
    }
    return {name: Net(lambda self, x, function=function: function(x)) for name, function in found.items()}


def shaped(shape, *layers):
    return nn.Sequential(nn.Unflatten(1, shape), *layers)


def layers():
    batch_norm = nn.BatchNorm1d(WIDTH)
    batch_norm(torch.randn(9, WIDTH) * 3 + 1)
    return {
        "Linear": nn.Linear(WIDTH, 5),
        "weight norm": nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, 5)),
        "spectral norm": nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, 5)),
        "BatchNorm": batch_norm,
        "LayerNorm": nn.LayerNorm(WIDTH),
        "RMSNorm": nn.RMSNorm(WIDTH),
        "GroupNorm": shaped((4, 3), nn.GroupNorm(2, 4)),
        "InstanceNorm": shaped((2, 6), nn.InstanceNorm1d(2)),
        "Dropout": nn.Dropout(),
        "Conv1d": shaped((2, 6), nn.Conv1d(2, 3, 3, padding=1, padding_mode="reflect"), nn.MaxPool1d(2)),
        "Conv2d": shaped((1, 3, 4), nn.Conv2d(1, 3, 2), nn.AvgPool2d(2, 1), nn.AdaptiveAvgPool2d(1)),
        "ConvTranspose2d": shaped((1, 3, 4), nn.ConvTranspose2d(1, 2, 2, 2), nn.Upsample(scale_factor=2)),
        "GRUCell": nn.GRUCell(WIDTH, 3),
        "LSTMCell": Net(lambda self, x: self.cell(x)[0], cell=nn.LSTMCell(WIDTH, 3)),
        "Transformer": shaped((3, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
    }


@pytest.mark.parametrize("family", [activations, functions, layers])
def test_onnx_runtime_gives_what_the_module_gives_at_inputs_from_tiny_to_huge(family):
    torch.manual_seed(0)
    parts = nn.ModuleDict(family()).eval()
    net = Net(
        lambda self, x: torch.cat([part(x).reshape(x.shape[0], -1) for part in self.parts.values()], 1), parts=parts
    )
    width = net(torch.ones(2, WIDTH)).shape[1]
    policy = nbr.Deterministic(net)
    policy.observation_space = spaces.Box(-np.inf, np.inf, (WIDTH,))
    policy.action_space = spaces.Box(-np.inf, np.inf, (width,))
    frozen = policy.frozen()
    sizes = np.logspace(-30, 8, 153)[:, None]
    inputs = (sizes * np.random.default_rng(0).standard_normal((len(sizes), WIDTH))).astype(np.float32)
    found = frozen(inputs)
    wrong = {}
    for name, part in parts.items():
        with torch.no_grad():
            expected = part(torch.tensor(inputs)).reshape(len(inputs), -1).numpy()
            # PyTorch's own rounding shows in how far it is from float64. Ours may be ten times that.
            exact = part.double()(torch.tensor(inputs).double()).reshape(len(inputs), -1).numpy()
        ours, found = np.split(found, [expected.shape[1]], 1)
        rounding = np.abs(expected - exact).max(1, keepdims=True)
        allowed = 2e-6 + 1e-5 * np.abs(expected) + 10 * rounding
        is_wrong = ~(np.abs(ours - expected) <= allowed)
        if is_wrong.any():
            wrong[name] = sizes[is_wrong.any(1)][0].item(), ours[is_wrong][0], expected[is_wrong][0]
    assert wrong == {}


def test_stable_baselines3s_networks_run_as_they_do_in_pytorch():
    torch_layers = pytest.importorskip("stable_baselines3.common.torch_layers")
    images = spaces.Box(0, 255, (4, 40, 40), np.uint8)

    def forward(self, x):
        for_actor, for_critic = self.extractor(self.cnn(x / 255))
        return self.action_net(for_actor), self.value_net(for_critic)

    net = Net(
        forward,
        cnn=torch_layers.NatureCNN(images, 32),
        extractor=torch_layers.MlpExtractor(32, [16], nn.Tanh, "cpu"),
        action_net=nn.Linear(16, 2),
        value_net=nn.Linear(16, 1),
    )
    with pool_of(sampling(images), nbr.Categorical(net, critic=net), engine="onnx") as pool:
        batch = pool.collect(6)
    logits, values = net(rows(batch.observations))
    assert_sampled_from(batch, logits)
    np.testing.assert_allclose(batch.extras["values"].ravel(), values.detach().ravel(), atol=1e-5)


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 6, batch_first=True)
        self.logits = nn.Linear(6, 2)
        self.value = nn.Linear(6, 1)

    def forward(self, x, state):
        output, (h, c) = self.lstm(x[:, None], (state[0][None], state[1][None]))
        return self.logits(output[:, 0]), self.value(output[:, 0]).squeeze(), (h[0], c[0])


def test_an_lstm_carries_each_envs_state_and_its_gradients_reach_back_in_time():
    torch.manual_seed(0)
    net = Memory()
    policy = nbr.Categorical(net, critic=net, state=(np.zeros(6), np.zeros(6)))
    with pool_of(sampling(spaces.Box(-2, 2, (4,))), policy, engine="onnx") as pool:
        batch = pool.collect(12)
    state = torch.zeros(2, 3, 6)
    steps = []
    for observations, first in zip(batch.observations, batch.first):
        logits, _, state = net(torch.tensor(observations), [part * torch.tensor(~first[:, None]) for part in state])
        steps.append(logits)
    assert_sampled_from(batch, torch.stack(steps))
    plain = torch.distributions.Categorical(logits=torch.stack(steps)).log_prob(torch.tensor(batch.actions))
    ours = policy.log_prob(batch.observations, batch.actions, batch.extras["state"], first=batch.first)
    weights = list(net.lstm.parameters())
    torch.testing.assert_close(torch.autograd.grad(ours.sum(), weights), torch.autograd.grad(plain.sum(), weights))
    values = policy.value(batch.observations, batch.extras["state"])
    np.testing.assert_allclose(values.detach(), batch.extras["values"], atol=1e-5)

"""The reused session and the call in place, held to the general way."""

from types import SimpleNamespace

import numpy as np
import pytest

import nbrollout as nbr
from nbrollout.core import shortcuts

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
nn = torch.nn
pytestmark = pytest.mark.slow
QUICK_WAYS = (shortcuts.IN_PLACE.name, shortcuts.REUSED_INTERPRETER.name)


def rollouts(net, env, envs):
    policy = nbr.Categorical(net)
    rng = np.random.default_rng(0)
    found = []
    with nbr.RolloutPool(env, policy, num_envs=envs, seed=0, backend="inline", engine="onnx") as pool:
        for _ in range(3):
            policy.set_flat(rng.normal(0, 0.3, len(policy.get_flat())))
            batch = pool.collect(20)
            found += [batch.actions, batch.extras["log_probs"]]
        found += [each.extras["log_probs"] for each in pool.episodes(3, seed=1)]
        return [*found, pool.evaluate(rng.normal(0, 0.3, (3, len(policy.get_flat()))), seed=1)]


@pytest.mark.parametrize("width", [64, 300])
def test_the_quick_ways_give_the_same_bits(width):
    net = nn.Sequential(nn.Linear(4, width), nn.ReLU(), nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, 2))
    taken = set()
    try:
        for env, envs in [("CartPole-v1", 1), ("CartPole-v1", 5), (nbr.compiled("CartPole-v1"), 4)]:
            shortcuts.SwitchOff(QUICK_WAYS).run()
            general = rollouts(net, env, envs)
            assert shortcuts.SwitchOff().run().isdisjoint(QUICK_WAYS)
            np.testing.assert_equal(rollouts(net, env, envs), general)
            taken |= shortcuts.SwitchOff().run()
    finally:
        shortcuts.SwitchOff().run()
    assert taken >= set(QUICK_WAYS if width == 64 else QUICK_WAYS[:1])


def test_without_onnx_runtime_s_private_names_the_data_is_the_same(monkeypatch):
    onnxruntime = pytest.importorskip("onnxruntime")
    net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
    shortcuts.SwitchOff().run()
    expected = rollouts(net, "CartPole-v1", 3)
    assert shortcuts.IN_PLACE.name in shortcuts.SwitchOff().run()

    usual = onnxruntime.InferenceSession.io_binding

    def public_part(session):
        binding = usual(session)
        return SimpleNamespace(bind_input=binding.bind_input, bind_output=binding.bind_output)

    monkeypatch.setattr(onnxruntime.InferenceSession, "io_binding", public_part)
    found = rollouts(net, "CartPole-v1", 3)
    assert shortcuts.IN_PLACE.name not in shortcuts.SwitchOff().run()
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)

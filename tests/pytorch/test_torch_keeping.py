"""Files, runs and checkpoints of PyTorch networks."""

import dataclasses
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from keep.samples import record
from torch_cases import mlp, nn, pool_of, torch

import nbrollout as nbr
from nbrollout.policy.keeping import saved as policy_file

onnx = pytest.importorskip("onnx")
pytestmark = pytest.mark.slow
SAMPLES = Path(record.__file__).parent


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    policy = nbr.Categorical(mlp(), critic=mlp(4, 1))
    pool_of("CartPole-v1", policy).close()
    path = tmp_path_factory.mktemp("torch") / "policy.zip"
    policy.save(path)
    return policy, path


def test_a_file_opens_with_onnx_runtime_alone_and_loads_into_a_module(saved):
    policy, path = saved
    code = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["torch", "onnx", "onnxscript", "tensorflow"]))
        import nbrollout as nbr
        print(nbr.load_policy(sys.argv[1]).probabilities([0, 1, 0, 1])[0])
    """
    script = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, timeout=60)
    expected = policy.net(torch.tensor([0.0, 1, 0, 1])).softmax(0)[0].item()
    assert float(script.stdout) == pytest.approx(expected, abs=1e-6), script.stderr
    other = nbr.Categorical(mlp(seed=1), critic=mlp(4, 1, seed=1))
    other.load(path)
    torch.testing.assert_close(other.critic.state_dict(), policy.critic.state_dict())
    other.net[1] = nn.ReLU()
    with pytest.raises(ValueError, match="computes something else"):
        other.load(path)
    assert b".py" not in policy_file.read(path).actor.graph.model


def test_the_sample_file_acts_as_it_did_and_fits_its_module():
    expected = np.load(SAMPLES / "policy_2_torch_actions.npy")
    head = record.torch_head()
    head.load(SAMPLES / "policy_2_torch.zip")
    for policy in (nbr.load_policy(SAMPLES / "policy_2_torch.zip"), head):
        np.testing.assert_allclose(policy(record.OBSERVATIONS, deterministic=True), expected, atol=1e-5)


def external_tensor():
    tensor = onnx.TensorProto(name="outside", dims=[1], data_type=onnx.TensorProto.FLOAT)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights.bin")
    return tensor


def in_a_branch(node):
    branch = onnx.helper.make_graph([node], "branch", [], [])
    return onnx.helper.make_node("If", ["x"], ["y"], then_branch=branch, else_branch=branch)


CONSTANT = onnx.helper.make_node("Constant", [], ["c"], value=external_tensor())
CUSTOM = onnx.helper.make_node("Gelu", ["x"], ["c"], domain="com.microsoft")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda model: model.graph.initializer.append(external_tensor()), "names another file"),
        (lambda model: model.graph.node.append(CONSTANT), "names another file"),
        (lambda model: model.graph.node.append(in_a_branch(CONSTANT)), "names another file"),
        (lambda model: model.graph.sparse_initializer.add(values=external_tensor()), "sparse tensor"),
        (lambda model: model.graph.node.append(in_a_branch(CUSTOM)), "custom operation, from 'com.microsoft'"),
        (lambda model: model.functions.add(name="mine"), "operations of its own"),
        (lambda model: model.graph.node.add(op_type="Loop"), "might never end"),
        (lambda model: setattr(model.graph.node[0], "op_type", "Unheard"), "damaged"),
        (lambda model: model.graph.output.append(model.graph.input[0]), "outputs are not"),
    ],
)
def test_a_graph_that_reaches_outside_its_file_is_refused(saved, tmp_path, edit, message):
    policy = policy_file.read(saved[1])
    model = onnx.load_from_string(policy.actor.graph.model)
    edit(model)
    graph = dataclasses.replace(policy.actor.graph, model=model.SerializeToString())
    actor = dataclasses.replace(policy.actor, graph=graph)
    policy_file.write(tmp_path / "edited.zip", dataclasses.replace(policy, actor=actor))
    with pytest.raises(ValueError, match=message):
        nbr.load_policy(tmp_path / "edited.zip")


class Remembering(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.body = mlp(seed=seed)

    def forward(self, x):
        self.latest = self.body(x)
        return self.latest


def train(folder, total, *, seed, rate=0.01, activation=nn.Tanh):
    """Each call has new objects with other weights, as a new kernel would."""
    torch.manual_seed(seed)
    net = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), activation(), nn.Linear(8, 2))
    policy = nbr.Categorical(net)
    optimizer = torch.optim.Adam(net.parameters(), rate)
    target = mlp(seed=seed)
    with pool_of("CartPole-v1", policy) as pool:
        run = nbr.learn.Run("mine", pool, total=total, checkpoint=folder, eval_every=30, progress=False)
        run.require_gradients(nbr.Categorical)
        run.keep(optimizer=optimizer, others=[target])
        with run:
            while run.going:
                batch = run.collect(30)
                net(torch.tensor(batch.observations).flatten(0, 1))  # This moves the batch norm's buffers.
                loss = policy.log_prob(batch.observations, batch.actions).mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                run.record(batch, loss=loss)
    return run.history, [net.state_dict(), optimizer.state_dict()["state"], target.state_dict()]


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_checkpoint_keeps_modules_and_optimizers_and_refuses_another_experiment(tmp_path):
    first, state = train(tmp_path, 60, seed=0)
    again, restored = train(tmp_path, 60, seed=1)
    torch.testing.assert_close(restored, state, rtol=0, atol=0)
    assert again.best([0, 0, 1, 1], deterministic=True) == first.best([0, 0, 1, 1], deterministic=True)
    longer, (_, moments, _) = train(tmp_path, 90, seed=2)
    assert (longer["steps"].tolist(), moments[0]["step"].item()) == ([30, 60, 90], 3)
    with pytest.raises(ValueError, match=r"optimizer\.lr was 0\.01, and is 0\.1"):
        train(tmp_path, 120, seed=0, rate=0.1)
    with pytest.raises(ValueError, match=r"policy\.net\.2 was a Tanh, and is a ReLU"):
        train(tmp_path, 120, seed=0, activation=nn.ReLU)


def test_a_checkpoint_keeps_the_learning_rate_its_scheduler_and_all_that_the_optimizer_trains(tmp_path):
    def rates(folder, total):
        policy = nbr.Categorical(mlp())
        outside = mlp(seed=1)
        optimizer = torch.optim.Adam([*policy.net.parameters(), *outside.parameters()], 0.1)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 4], 0.5)
        with (
            pool_of("CartPole-v1", policy, engine="torch") as pool,
            nbr.learn.Run("mine", pool, total=total, unit="updates", checkpoint=folder, progress=False) as run,
        ):
            run.keep(optimizer=optimizer, scheduler=scheduler)
            while run.going:
                optimizer.zero_grad()
                outside(torch.ones(4)).square().sum().backward()
                optimizer.step()
                scheduler.step()
                run.record(rate=optimizer.param_groups[0]["lr"], output=outside(torch.ones(4))[0])
        return run.history["rate"].tolist(), run.history["output"].tolist()

    rates(tmp_path / "cut", 2)
    rates(tmp_path / "cut", 3)
    assert rates(tmp_path / "cut", 5) == rates(tmp_path / "whole", 5)
    assert rates(tmp_path / "whole", 5)[0] == [0.05, 0.05, 0.05, 0.025, 0.025]


def test_the_same_cell_goes_on_although_the_module_remembers_its_output_and_is_in_another_mode(tmp_path):
    for generations in (1, 2):
        net = Remembering(generations).train(generations == 1)
        net(torch.ones(generations, 4))
        with pool_of("CartPole-v1", nbr.Categorical(net)) as pool:
            history = nbr.learn.cem(pool, generations=generations, population=4, checkpoint=tmp_path, progress=False)
    assert (len(history), net.training) == (2, False)


@pytest.mark.parametrize("learner", ["ppo", "trpo", "dqn", "sac"])
def test_the_gradient_learners_say_that_they_are_tensorflows(learner):
    head = {"dqn": lambda net: nbr.EpsilonGreedy(net, 0.1), "sac": nbr.SquashedGaussian}.get(learner, nbr.Categorical)
    env, net = ("Pendulum-v1", mlp(3, 1)) if learner == "sac" else ("CartPole-v1", mlp())
    with pool_of(env, head(net), engine="torch") as pool, pytest.raises(TypeError, match="written in TensorFlow"):
        getattr(nbr.learn, learner)(pool, total_steps=100)


def test_to_keras_says_that_it_is_tensorflows():
    with pool_of("CartPole-v1", nbr.Categorical(mlp())) as pool, pytest.raises(TypeError, match="needs a TensorFlow"):
        pool.policy.to_keras()


def test_searches_improve_a_module():
    policy = nbr.Deterministic(mlp())
    with pool_of("CartPole-v1", policy) as pool:
        history = nbr.learn.cem(pool, generations=6, population=20, max_steps=100, progress=False)
    assert np.mean(history["mean_return"][-1]) > 2 * history["mean_return"][0]

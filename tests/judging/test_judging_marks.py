"""`nbrollout mark`, on a folder as a learning platform gives it."""

import csv
import dataclasses
import io
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.marks import linux_only

import nbrollout as nbr
from nbrollout.policy.keeping import saved as policy_file

pytestmark = pytest.mark.slow
SAMPLES = Path(__file__).parents[1] / "keep" / "samples"


def mark(*arguments, cwd=None):
    command = [sys.executable, "-m", "nbrollout", "mark", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, cwd=cwd, timeout=110)
    rows = list(csv.DictReader(io.StringIO(done.stdout.decode("utf-8-sig"), newline="")))
    return done, {row.pop("file"): row for row in rows}


def hand_in(path, weights):
    policy = nbr.Deterministic(nbr.NumpyMLP([4, 2]))
    policy.set_flat(weights)
    path.parent.mkdir(parents=True, exist_ok=True)
    with nbr.RolloutPool("CartPole-v1", policy, backend="inline") as pool:
        policy.save(path)
        return pool.episodes(3, seed=5, deterministic=True).returns


def pushing(action):
    return np.append(np.zeros(8), np.arange(2) == action)


@linux_only
def test_each_submission_gets_a_row_with_its_score_or_the_reason(tmp_path):
    names = ['Zoe\u0308 O\'Neil, 12_file_/my "agent".ZIP', "=1+1;=2.zip", "007", "a\nb\x1b[31m.zip"]
    shown = ['Zoë O\'Neil, 12_file_/my "agent".ZIP', "'=1+1;=2.zip", "'007", r"a\nb\x1b[31m.zip"]
    rng = np.random.default_rng(0)
    expected = [hand_in(tmp_path / name, rng.normal(size=10)) for name in names]
    for stray in ("__MACOSX/x/._agent.zip", "._agent.zip", ".DS_Store", "notes.txt", "run/checkpoint.lock"):
        (tmp_path / stray).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / stray).write_text("stray")
    shutil.copy(SAMPLES / "checkpoint_2_cem.zip", tmp_path / "run" / "checkpoint.zip")
    shutil.copy(SAMPLES / "episodes_3.zip", tmp_path)
    shutil.copy(SAMPLES / "policy_1_numpy.zip", tmp_path / "other env.zip")
    shutil.unpack_archive(tmp_path / "007", tmp_path / "unpacked", "zip")
    (tmp_path / "cut.zip").write_bytes((tmp_path / "007").read_bytes()[:400])
    (tmp_path / "model.keras").write_text("weights")
    saved = policy_file.read(tmp_path / "007")
    saved.actor.weights[0][:] = np.nan
    policy_file.write(tmp_path / "nan.zip", dataclasses.replace(saved))
    reasons = {
        "run/checkpoint.zip": "It is a checkpoint",
        "episodes_3.zip": "episode",
        "other env.zip": "the env",
        "unpacked/manifest.json": "unpacked",
        "cut.zip": "cut short",
        "model.keras": "not a policy",
        "nan.zip": "NaN",
    }

    done, rows = mark("CartPole-v1", tmp_path, "--episodes=3", "--seed=5")
    assert done.returncode == 0 and done.stdout.startswith(b"\xef\xbb\xbffile,mean_return,std,episodes,error\r\n")
    assert rows.keys() == {*shown, *reasons}
    for name, returns in zip(shown, expected):
        row = rows[name]
        assert [float(row["mean_return"]), float(row["std"])] == pytest.approx([returns.mean(), returns.std()])
        assert (row["episodes"], row["error"]) == ("3", "")
    assert {name: rows[name]["error"] for name in reasons if reasons[name] not in rows[name]["error"]} == {}
    assert {(rows[name]["mean_return"], rows[name]["episodes"]) for name in reasons} == {("", "0")}
    assert str(tmp_path).encode() not in done.stdout and done.stderr.decode().strip().endswith("policy: notes.txt")


def test_a_students_folder_without_a_policy_and_a_hidden_policy_get_rows(tmp_path):
    hand_in(tmp_path / "week 3" / "Ada" / "code" / "agent.zip", pushing(0))
    hand_in(tmp_path / "week 3" / "Bo" / ".agent.zip", pushing(0))
    for folder in ("Ada/plots", "Cy", "Di"):
        (tmp_path / "week 3" / folder).mkdir()
    (tmp_path / "week 3" / "Cy" / "report.pdf").write_text("no policy")
    _, rows = mark("CartPole-v1", tmp_path, "--episodes=1")
    found = {name.removeprefix("week 3/"): row["error"][:14] for name, row in rows.items()}
    assert found == {"Ada/code/agent.zip": "", "Bo/.agent.zip": "", "Cy": "No policy file", "Di": "No policy file"}


TEACHERS_ENV = """
import gymnasium as gym

class Noisy(gym.Wrapper):
    def step(self, action):
        print("a step")
        return *self.env.step(action)[:2], True, False, {}

def make():
    return Noisy(gym.make("CartPole-v1"))
"""


@linux_only
def test_a_file_that_never_returns_or_eats_memory_costs_only_its_own_row(tmp_path):
    onnx = pytest.importorskip("onnx")
    from nbrollout.engines.base import NetworkInput
    from nbrollout.engines.onnx.graph import OnnxGraph

    def hostile(name, size, operation):
        """Its matrix depends on the observation, so that it is made only when the policy acts."""
        model = onnx.parser.parse_model(f"""
            <ir_version: 10, opset_import: ["" : 20]>
            graph (float[rows, 4] x) => (float[rows, 2] y) <int64[2] size = {{{size}, {size}}}, float[4, 2] w = {{1, 1, 1, 1, 1, 1, 1, 1}}> {{
                one = ReduceSum <keepdims = 0> (x)
                m0 = Expand (one, size)
                {" ".join(f"m{at + 1} = {operation} (m{at}, m0)" for at in range(200))}
                total = ReduceSum <keepdims = 0> (m200)
                scores = MatMul (x, w)
                y = Add (scores, total)
            }}""")  # noqa: E501
        graph = OnnxGraph((NetworkInput(0, (4,), "float32"),), model.SerializeToString(), (), False)
        saved = policy_file.read(tmp_path / "in" / "fine.zip")
        actor = dataclasses.replace(saved.actor, graph=graph)
        policy_file.write(tmp_path / "in" / name, dataclasses.replace(saved, actor=actor))

    hand_in(tmp_path / "in" / "fine.zip", pushing(1))
    hostile("slow.zip", 3000, "MatMul")
    hostile("greedy.zip", 15_000, "Add")
    (tmp_path / "course_env.py").write_text(TEACHERS_ENV)
    done, rows = mark("course_env:make", "in", "--timeout=4", "--memory-limit=600MB", cwd=tmp_path)
    assert rows["fine.zip"] == {"mean_return": "1.0", "std": "0.0", "episodes": "20", "error": ""}
    assert "more than 4 s" in rows["slow.zip"]["error"] and "memory" in rows["greedy.zip"]["error"]
    assert done.stdout.startswith(b"file,") and len(rows) == 3


def test_a_wrong_env_or_folder_is_one_error_and_no_table(tmp_path):
    hand_in(tmp_path / "fine.zip", pushing(0))
    for arguments, message in [
        (["CartPol-v1", tmp_path], "Did you mean 'CartPole-v1'"),
        (["nowhere:make", tmp_path], "Can't import nowhere"),
        (["CartPole-v1", tmp_path / "fine.zip"], "is not a folder"),
    ]:
        done, _ = mark(*arguments)
        assert (done.returncode, done.stdout) == (1, b"") and message in done.stderr.decode()
        assert b"Traceback" not in done.stderr

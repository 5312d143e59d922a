"""`SyncVectorEnv` is the oracle: the same calls must give the same values."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from vector_envs import Sampler, assert_same

import nbrollout as nbr

FIXED = [
    spaces.Box(-1, 1, (3,)),
    spaces.Box(0, 255, (4, 5, 3), np.uint8),
    spaces.Box(-1, 1, (), np.float64),
    spaces.Box(-1, 1, (2,), np.float16),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([[2, 3], [4, 5]]),
    spaces.MultiBinary(3),
]
RAGGED = [
    spaces.Text(5),
    spaces.Sequence(spaces.Discrete(4)),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
]
SPACES = st.recursive(
    st.sampled_from(FIXED * 3 + RAGGED),
    lambda parts: (
        st.lists(parts, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), parts, min_size=1).map(spaces.Dict)
    ),
    max_leaves=4,
)
CALLS = st.lists(
    st.tuples(
        st.sampled_from(["step"] * 4 + ["split step", "recast step", "reset", "seeds", "mask", "set", "get"]),
        st.integers(0, 2**20),
    ),
    min_size=8,
    max_size=25,
)
CASES = {
    "observation_space": SPACES,
    "action_space": st.sampled_from(FIXED) | SPACES,
    "infos": st.sampled_from(["none", "numbers", "mixed"]),
    "mode": st.sampled_from(AutoresetMode),
    "count": st.integers(1, 5),
    "copies": st.booleans(),
    "calls": CALLS,
}
SETTINGS = {"derandomize": True, "deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}


def play(envs, call, number):
    rng, count = np.random.default_rng(number), envs.num_envs
    if call.endswith("step"):
        envs.action_space.seed(number)
        actions = envs.action_space.sample()
        if call == "recast step" and isinstance(actions, np.ndarray):
            other = np.float64 if actions.dtype.kind == "f" else np.int16
            actions = actions.tolist() if number % 2 else np.asfortranarray(actions.astype(other))
        if call == "split step" and not isinstance(envs, SyncVectorEnv):
            envs.step_async(actions)
            return envs.step_wait()
        return envs.step(actions)
    if call == "reset":
        return envs.reset(seed=number if number % 2 else None, options={"x": number})
    if call == "seeds":
        return envs.reset(seed=[int(each) or None for each in rng.integers(0, 3, count)])
    if call == "mask":
        mask = rng.random(count) < 0.4
        mask[number % count] = True
        return envs.reset(seed=number, options={"reset_mask": mask, "x": 1.5})
    if call == "set":
        return envs.set_attr("gain", rng.random(count).tolist())
    return envs.get_attr("took"), envs.np_random_seed, [each.bit_generator.state for each in envs.np_random]


def compare(observation_space, action_space, infos, mode, count, copies, calls, **ours_only):
    env_fns = [partial(Sampler, observation_space, action_space, infos)] * count
    oracle = SyncVectorEnv(env_fns, autoreset_mode=mode)
    with nbr.ParallelVectorEnv(env_fns, autoreset_mode=mode, copy=copies, **ours_only) as envs:
        for name in ("observation_space", "action_space", "single_observation_space", "metadata", "render_mode"):
            assert getattr(envs, name) == getattr(oracle, name)
        history = []
        for call, number in [("reset", 1), *calls]:
            ours, theirs = play(envs, call, number), copy.deepcopy(play(oracle, call, number))
            assert_same(ours, theirs, call)
            history.append((ours, theirs))
            if mode is AutoresetMode.DISABLED and call.endswith("step") and (ended := theirs[2] | theirs[3]).any():
                assert_same(*[each.reset(options={"reset_mask": ended}) for each in (envs, oracle)])
    for ours, theirs in history if copies else ():
        assert_same(ours, theirs, "after later calls")


@settings(max_examples=25, **SETTINGS)
@given(**CASES, backend=st.sampled_from(["inline", "thread"]), num_workers=st.integers(1, 3))
@pytest.mark.slow
def test_in_process_workers_give_syncs_values(**case):
    compare(**case)


@pytest.mark.slow
@pytest.mark.timeout(600)
@settings(max_examples=20, **SETTINGS)
@given(**CASES, shared_memory=st.sampled_from([True, True, True, False]), num_workers=st.integers(1, 2))
def test_worker_processes_give_syncs_values(**case):
    compare(**case)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
def test_gymnasiums_wrappers_give_the_same_on_top(mode):
    def wrap(envs):
        envs = wrappers.NormalizeReward(wrappers.ClipAction(wrappers.RecordEpisodeStatistics(envs)))
        envs = wrappers.NormalizeObservation(envs) if mode.value == "NextStep" else envs
        return wrappers.DictInfoToList(envs) if as_lists else envs

    as_lists = not gym.__version__.startswith("1.2.")  # There, that wrapper can't take Gymnasium's own statistics.

    arguments = {"max_episode_steps": 7, "vector_kwargs": {"autoreset_mode": mode}}
    ours = wrap(nbr.make_vec("Pendulum-v1", 3, num_workers=2, **arguments))
    theirs = wrap(gym.make_vec("Pendulum-v1", 3, "sync", **arguments))
    assert_same(ours.reset(seed=3), theirs.reset(seed=3))
    episodes = 0
    for actions in np.random.default_rng(0).normal(0, 3, (20, 3, 1)):
        results = ours.step(actions), theirs.step(actions)
        for info in results[0][4] + results[1][4] if as_lists else (results[0][4], results[1][4]):
            episodes += info.get("episode", {}).pop("t", None) is not None
        assert_same(*results)
    assert episodes == (12 if as_lists else 4)
    ours.close()
    assert ours.unwrapped.closed


@pytest.mark.slow
@pytest.mark.parametrize("name", ["HalfCheetah-v5", "ale_py:ALE/Seaquest-v5"])
def test_real_simulators_give_syncs_values(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log where it runs.
    pytest.importorskip("ale_py" if "ALE" in name else "mujoco")
    arguments = {"max_episode_steps": 9, "vector_kwargs": {"autoreset_mode": "SameStep"}}
    oracle = gym.make_vec(name, 3, "sync", **arguments)
    with nbr.make_vec(name, 3, num_workers=2, **arguments) as envs:
        assert_same(envs.reset(seed=0), oracle.reset(seed=0))
        for number in range(20):
            assert_same(play(envs, "step", number), play(oracle, "step", number))

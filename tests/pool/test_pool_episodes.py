import gymnasium as gym
import numpy as np
import pytest
from PIL import Image
from pool_envs import Counter, GlobalNoise, LongOrShort, contents, inline, same, stories

import nbrollout as nbr
from nbrollout.rollout.episodes import runner as episode_runner
from nbrollout.runtime import resources


def cartpole(**options):
    return inline("CartPole-v1", nbr.Categorical(nbr.NumpyMLP([4, 8, 2], seed=0)), **options)


def test_an_episode_replays_from_its_seed():
    for episode in cartpole().episodes(5):
        env = gym.make("CartPole-v1")
        observations = [env.reset(seed=episode.seed)[0], *[env.step(action)[0] for action in episode.actions]]
        assert same(np.stack(observations), episode.observations)
        assert episode.terminated is True and episode.truncated is False


def test_episode_i_depends_only_on_the_seed_and_i():
    many = cartpole().episodes(70, seed=5)
    assert same(stories(cartpole(num_envs=5, num_workers=3, seed=9).episodes(20, seed=5)), stories(many[:20]))
    with cartpole(backend="spawn", num_workers=2) as pool:
        assert same(stories(pool.episodes(70, seed=5)), stories(many))
    assert many.lengths.tolist() == many.returns.tolist()


def test_long_episodes_get_the_same_noise_in_any_company():
    policy = nbr.Gaussian(nbr.NumpyMLP([3, 1], seed=0))
    envs = [lambda n=n: gym.make("Pendulum-v1", max_episode_steps=n) for n in (300, 7, 41)]
    together, alone = inline(envs, policy).episodes(9, seed=1), inline(envs, policy).episodes(1, seed=1)
    assert same(stories(together[:1]), stories(alone))
    assert same(stories(together), stories(inline(envs, policy, num_workers=3).episodes(9, seed=1)))


def test_envs_that_draw_from_global_generators_still_depend_only_on_the_seed():
    many = inline(GlobalNoise).episodes(30, seed=2)
    assert len(set(many.returns)) == 30
    assert same(inline(GlobalNoise, num_workers=2).episodes(11, seed=2).returns, many.returns[:11])


def test_episode_i_runs_on_a_copy_of_its_own_env():
    pool = inline(lambda: Counter(np.random.randint(1, 1000)), num_envs=4, num_workers=2)
    lasts = pool.get_attr("last")
    assert len(set(lasts)) == 4
    assert pool.episodes(8).lengths.tolist() == [*lasts, *lasts]


def test_calls_without_a_seed_are_fresh_and_repeat_with_the_pool():
    first, second = ([pool.episodes(3), pool.episodes(3)] for pool in (cartpole(), cartpole()))
    assert len({each.seed for call in first for each in call}) == 6
    assert same(list(map(stories, first)), list(map(stories, second)))


@pytest.mark.parametrize("env", ["CartPole-v1", GlobalNoise])
def test_episodes_leave_collect_undisturbed(env):
    plain, mixed = inline(env), inline(env)
    for _ in range(2):
        mixed.episodes(4)
        assert same(contents(plain.collect(7)), contents(mixed.collect(7)))


def test_short_episodes_are_not_favoured():
    assert 0.4 < np.mean(inline(LongOrShort, num_workers=2).episodes(200).lengths == 100) < 0.6


def test_max_steps_truncates():
    episodes = inline([lambda: Counter(500), lambda: Counter(2)], num_envs=2).episodes(4, max_steps=130)
    assert [(len(e), e.terminated, e.truncated) for e in episodes] == [(130, False, True), (2, True, False)] * 2
    assert episodes[0].observations[:, 0].tolist() == list(range(131))


def test_an_endless_env_meets_a_stated_limit(monkeypatch):
    monkeypatch.setattr(episode_runner, "LONGEST_EPISODE", 1000)
    with pytest.raises(ValueError, match=r"limit is 1,000 steps.*max_steps"):
        inline(lambda: Counter(-1)).episodes(2)


def test_endless_images_stop_before_memory_runs_out(monkeypatch):
    image, space = np.zeros((500, 500), np.uint8), gym.spaces.Box(0, 255, (500, 500), np.uint8)
    pool = inline(lambda: gym.wrappers.TransformObservation(Counter(-1), lambda _: image, space))
    monkeypatch.setattr(resources, "memory", lambda *_: resources.Memory(2**40, "machine", 2**27))
    with pytest.raises(ValueError, match="limit of 32 MiB"):
        pool.episodes(1)


class Telling(Counter):
    def __init__(self, make_value):
        super().__init__(50)
        self.make_value = make_value

    def step(self, action):
        return *super().step(action)[:4], {"value": self.make_value()}


def test_an_info_that_cannot_be_kept_is_refused_by_name(monkeypatch):
    with pytest.raises(nbr.TransferError, match=r"info\['value'\]"):
        inline(lambda: Telling(lambda: (each for each in ()))).episodes(1)
    pool = inline(lambda: Telling(lambda: np.zeros(1 << 20, np.uint8)))
    monkeypatch.setattr(resources, "memory", lambda *_: resources.Memory(2**40, "machine", 40 << 20))
    with pytest.raises(ValueError, match=r"info\['value'\], don't fit in memory"):
        pool.episodes(1)


def test_rendered_episode_is_an_animation(tmp_path):
    episode = cartpole().episodes(1, render=True, max_steps=6)[0]
    assert episode.frames.shape == (7, 400, 600, 3)
    assert "data:image/gif" in episode._repr_html_()
    episode.save_gif(tmp_path / "run.gif")
    with Image.open(tmp_path / "run.gif") as gif:
        assert gif.size == (600, 400) and gif.n_frames > 1


def test_a_replay_stays_off_the_chart_of_returns(monkeypatch):
    pool, charted = cartpole(), []
    monkeypatch.setattr(pool._supervisor.monitor, "add_scores", charted.extend)
    pool.episodes(1, render=True, max_steps=2)
    pool.episodes(1, max_steps=3)
    assert charted == [3]


def test_rendering_a_factory_says_how():
    with pytest.raises(ValueError, match='render_mode="rgb_array"'):
        inline(lambda: gym.make("CartPole-v1")).episodes(1, render=True)


@pytest.mark.parametrize("deterministic", [False, True])
def test_evaluate_gives_what_episodes_would_with_each_row(deterministic):
    pool = cartpole(num_workers=2)
    own = pool.policy.get_flat()
    rows = np.random.default_rng(0).normal(size=(40, len(own)))
    returns = pool.evaluate(rows, episodes=3, seed=4, max_steps=60, deterministic=deterministic)
    assert same(pool.policy.get_flat(), own)
    for row, mean in zip(rows[::5], returns[::5]):
        pool.policy.set_flat(row)
        assert pool.episodes(3, seed=4, max_steps=60, deterministic=deterministic).returns.mean() == mean
    assert len(set(returns)) > 10


@pytest.mark.parametrize("rows", [np.zeros((3, 5)), np.zeros(58), np.full((2, 58), np.nan), [[0] * 58, [0]], []])
def test_bad_candidates_get_the_expected_shape(rows):
    with pytest.raises(ValueError, match=r"\(population, 58\)"):
        cartpole().evaluate(rows)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_candidate_that_is_not_finite_is_named_and_a_huge_one_is_not(dtype, value):
    rows = np.zeros((4, 58), dtype)
    rows[1, 0], rows[2, 57] = 1e30, value
    with cartpole() as pool:
        assert pool.evaluate(rows[:2]).shape == (2,)
        with pytest.raises(ValueError, match="Candidate 2 holds NaN or infinity"):
            pool.evaluate(rows)


def test_evaluate_needs_a_head():
    with pytest.raises(TypeError, match="nbr.Categorical"):
        inline(Counter).evaluate(np.zeros((1, 1)))

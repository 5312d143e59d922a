"""Works out the rewards, the score and the success of a whole episode that has ended."""

import math

import numpy as np

from nbrollout.envs import recorders
from nbrollout.envs.recorders import GameResult
from nbrollout.rollout.steppers.base import EnvEpisode
from nbrollout.rollout.steppers.game import GameEpisode


def game_result(episode: EnvEpisode, rewards: np.ndarray) -> GameResult:
    """The score that the env has recorded, if it has, and otherwise the sum of the rewards."""
    total = float(rewards.sum())
    if isinstance(episode, GameEpisode):
        return _mean_of_agents(episode, total, len(rewards))
    if episode.recorder is not None:
        result = episode.recorder.result(episode.infos[0])
    else:
        result = episode.result or recorders.result_from(episode.infos[0], total, len(rewards))
    # A recorder adds up in another order, and `Monitor` rounds. That alone must not make a score differ from the sum.
    is_the_sum = math.isclose(result.score, total, rel_tol=1e-12, abs_tol=1e-6)
    if is_the_sum or (episode.recorder is None and math.isnan(result.score)):
        return result._replace(score=total)
    return result


def _mean_of_agents(game: GameEpisode, total: float, length: int) -> GameResult:
    infos = [info for agent, info in zip(game.agents, game.infos) if agent.length]
    results = [recorders.result_from(info, total, length) for info in infos]
    successes = [each.success for each in results if not math.isnan(each.success)]
    if infos and all(map(recorders.has_record, infos)):
        total = sum(each.score for each in results) / len(results)
    return GameResult(total, sum(successes) / len(successes) if successes else math.nan, length)


def joined_rewards(episode: EnvEpisode, blocks: list[np.ndarray]) -> np.ndarray:
    """In a game, each step's rewards are summed and divided by the number of agents that took part."""
    rewards = np.concatenate(blocks)
    return rewards / sum(agent.length > 0 for agent in episode.agents) if isinstance(episode, GameEpisode) else rewards

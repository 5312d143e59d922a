"""The worked solutions. In a notebook, `labkit.solution("refit")` shows one."""

# They are written to be pasted into a cell, in place of the exercise.
# ruff: noqa: ANN001, ANN201

import time

import numpy as np


def sample_population(mean, std, size, rng):
    # Every weight of every candidate gets noise of its own. `mean` and `std` are broadcast over the rows.
    return mean + std * rng.standard_normal((size, len(mean)))


def refit(candidates, returns, count):
    # argsort puts the smallest first, so the elites are at the end.
    elites = candidates[np.argsort(returns)[-count:]]
    # Axis 0 runs over the elites, which leaves one figure for each weight.
    return elites.mean(axis=0), elites.std(axis=0)


def standard_error(returns):
    # ddof=1, because the spread is measured around the sample's own mean.
    return np.std(returns, ddof=1) / np.sqrt(len(returns))


def rewards_to_go(rewards, gamma):
    # G[t] = r[t] + gamma * G[t + 1], so one pass from the end is enough.
    result, later = np.zeros(len(rewards)), 0.0
    for t in reversed(range(len(rewards))):
        result[t] = later = rewards[t] + gamma * later
    return result


def td_errors(rewards, values, next_values, terminated, truncated, gamma):
    # `truncated` plays no part: the clock ran out, but the state that was reached is worth as much as ever.
    return rewards + gamma * np.where(terminated, 0.0, next_values) - values


def advantages_from(errors, terminated, truncated, gamma, lam):
    # Here both flags count: after either, the next row belongs to another episode.
    ended = terminated | truncated
    result, later = np.zeros(errors.shape), 0.0
    for t in reversed(range(len(errors))):
        result[t] = later = errors[t] + gamma * lam * np.where(ended[t], 0.0, later)
    return result


def clipped_objective(ratio, advantages, clip):
    import tensorflow as tf

    # The minimum is taken after multiplying: a negative advantage turns the order round.
    clipped = tf.clip_by_value(ratio, 1 - clip, 1 + clip)
    return tf.minimum(ratio * advantages, clipped * advantages)


def throughput(pool, steps, clock=time.perf_counter):
    pool.collect(steps)  # The first call pays for resets and for loading the policy.
    began = clock()
    pool.collect(steps)
    return steps * pool.num_envs / (clock() - began)


def speedup(share, workers):
    # With one worker, an iteration takes 1. Only `share` of that is divided.
    return 1 / ((1 - share) + share / workers)


def leak_per_step(steps, memory):
    # The slope of a line through the later half. The earlier half holds warm-up, which is no leak.
    half = len(steps) // 2
    slope, _ = np.polyfit(steps[half:], memory[half:], 1)
    return slope


def q_target(reward, next_q, terminated, gamma):
    # The agent may explore next, but the target assumes its best action. That makes Q-learning off-policy.
    return reward if terminated else reward + gamma * np.max(next_q)


def epsilon_at(step, steps, start, end):
    done = min(step / steps, 1)
    return start + done * (end - start)


def double_q_targets(rewards, next_q, slow_q, terminated, gamma):
    picked = next_q.argmax(axis=1)
    # Two index arrays are read in pairs, which gives one entry of each row.
    worth = slow_q[np.arange(len(picked)), picked]
    return rewards + gamma * np.where(terminated, 0.0, worth)


def masked_chances(logits, mask):
    # The exponential of -inf is 0. Taking off each row's highest score changes no chance, and prevents overflow.
    scores = np.where(mask, logits, -np.inf)
    weights = np.exp(scores - scores.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def winning_move(board):
    squares, numbers = board.ravel(), np.arange(9).reshape(3, 3)
    for line in (*numbers, *numbers.T, numbers.diagonal(), numbers[::-1].diagonal()):
        # Only two of your own marks and an empty square add up to 2.
        if squares[line].sum() == 2:
            return line[squares[line] == 0][0]
    return -1


def outcome_shares(returns):
    # The mean of an array of True and False is the share that is True.
    return np.mean(returns > 0), np.mean(returns == 0), np.mean(returns < 0)


def steering(observations):
    # Turned on its side, the array unpacks into its columns.
    offset, heading, speed, bend, wind = observations.T
    return np.clip(speed * bend - wind - offset - 3 * heading, -1, 1)


def nearest_distance(visited, known):
    # The new axis pairs every visited row with every known one, which gives the shape [n, m, numbers].
    differences = visited[:, None] - known
    return np.linalg.norm(differences, axis=2).min(axis=1)


def corrections(observations, actions, teacher):
    # The clone's own actions play no part: they only led to these states. No action follows the last one.
    return teacher(observations[:-1])

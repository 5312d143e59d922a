"""The self-checks of lab 5."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from labkit import solutions
from labkit.comparing import Answer, Wrong, call, compare, described, is_same, varied

_FROM_THE_END = "Each step needs the result of the step after it. Start from the end, and run the loop backwards."


def rewards_to_go(answer: Answer) -> None:
    rng = np.random.default_rng(0)
    for (length, gamma), kind in itertools.product([(5, 0.5), (4, 0.9), (1, 0.9), (9, 1.0), (500, 0.98)], range(4)):
        rewards = varied(rng, length, kind)
        right, powers = solutions.rewards_to_go(rewards, gamma), gamma ** np.arange(length)
        mistakes = {
            "The numbers are right, but in reverse order.": right[::-1],
            "gamma isn't used. Each step further off counts gamma times less.": solutions.rewards_to_go(rewards, 1),
            "That sums the past. An action answers for what comes after it, so start from the end.": (
                solutions.rewards_to_go(rewards[::-1], gamma)[::-1]
            ),
            _FROM_THE_END: (rewards, rewards + gamma * np.append(rewards[1:], 0)),
            "That discounts from the episode's start. Discount from step t: its own reward counts in full.": (
                right * powers
            ),
            "Step t's own reward is missing or discounted. It counts in full.": (right - rewards, gamma * right),
            "That discounts each reward, but doesn't add up those that follow.": rewards * powers,
            "That is the return of the whole episode. Give one for each step.": (right[0], np.full(length, right[0])),
        }
        compare(call(answer, rewards, gamma), right, mistakes, described(rewards=rewards, gamma=gamma))


def _flags(rng: np.random.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """`terminated` and `truncated`. The first pair has each kind of ending, and an episode of four steps."""
    yield (
        np.array([[0, 0], [1, 0], [0, 0], [0, 0], [0, 1], [0, 0]], bool),
        np.array([[0, 1], *[[0, 0]] * 3, [0, 1], [0, 0]], bool),
    )
    for shape, chance in [((4, 4), 0.3), ((1, 3), 0.5), ((50, 1), 0.05), ((7, 2), 0), ((3, 9), 0.6), ((600, 8), 0.003)]:
        for _ in range(4):
            yield rng.random(shape) < chance, rng.random(shape) < chance


def td_errors(answer: Answer) -> None:
    rng = np.random.default_rng(0)
    for kind, (terminated, truncated) in enumerate(_flags(rng)):
        rewards, gamma = varied(rng, terminated.shape, kind), (0.5, 0.9, 0.98)[kind % 3]
        # A critic's values are float32. Quarters keep their arithmetic exact, in whatever order it is done.
        values, next_values = (np.float32((4 * varied(rng, terminated.shape, kind)).round() / 4) for _ in range(2))
        _compare_td_errors(answer, rewards, values, next_values, terminated, truncated, gamma)


def _compare_td_errors(answer: Answer, *arguments: Any) -> None:
    rewards, values, next_values, terminated, truncated, gamma = arguments

    def stopping_at(stops: Any, gamma: float = gamma, following: Any = next_values) -> np.ndarray:
        return solutions.td_errors(rewards, values, following.astype(float), stops, truncated, gamma)

    right = stopping_at(terminated)
    mistakes = {
        "A truncated step lost its future. The clock ran out, but the next state still has its value.": (
            stopping_at(terminated | truncated)
        ),
        "A terminated step still counts next_values. After termination there is nothing more to earn.": stopping_at(
            False
        ),
        "One env's end doesn't end the others. Mask entry by entry, without any() or all().": stopping_at(True),
        "The flags are swapped: it is terminated that has no future.": stopping_at(truncated),
        "A step with both flags has terminated, whatever the clock says.": stopping_at(terminated & ~truncated),
        "The mask is inside out: keep next_values where terminated is False.": stopping_at(~terminated),
        "Mask only next_values. A terminated step still has its reward and its own value.": (
            right * ~terminated,
            right - rewards * terminated,
            right + values * terminated,
        ),
        "next_values isn't discounted. Multiply it by gamma.": stopping_at(terminated, 1),
        "That is the target. The error is the target minus values.": right + values,
        "The sign is reversed: a step that went better than expected has a positive error.": -right,
    }
    case = described(rewards=rewards, values=values, next_values=next_values, gamma=gamma)
    case += f", {described(terminated=terminated.astype(int), truncated=truncated.astype(int))}"
    compare(call(answer, *arguments), right, mistakes, case)


def advantages_from(answer: Answer) -> None:
    rng = np.random.default_rng(0)
    for kind, (terminated, truncated) in enumerate(_flags(rng)):
        gamma, lam = [(0.5, 0.8), (0.9, 0.25), (0.98, 0.95), (0.98, 1.0), (0.98, 0.0)][kind % 5]
        _compare_advantages(answer, varied(rng, terminated.shape, kind), terminated, truncated, gamma, lam)


def _compare_advantages(answer: Answer, *arguments: Any) -> None:
    errors, terminated, truncated, gamma, lam = arguments
    ended, decay = terminated | truncated, gamma * lam

    def cut_at(cuts: np.ndarray, decay: float = decay, errors: np.ndarray = errors) -> np.ndarray:
        return solutions.advantages_from(errors, cuts, cuts, decay, 1)

    right, following = cut_at(ended), np.concatenate([errors[1:], 0 * errors[:1]])
    forwards = [cut_at(cuts[::-1], decay, errors[::-1])[::-1] for cuts in (ended, np.roll(ended, 1, 0))]
    mistakes = {
        _FROM_THE_END: (errors, errors + decay * ~ended * following, *forwards),
        "The sum runs on past a truncated step, into the next episode. Cut it at either flag.": cut_at(terminated),
        "The sum runs on past a terminated step. Cut it at either flag.": cut_at(truncated),
        "The sum never stops at an episode's end. Cut it at either flag.": cut_at(ended & False),
        "The sum stops only where both flags are set. Cut it at either flag.": cut_at(terminated & truncated),
        "The cut is one step early. The flags of row t say whether row t + 1 is another episode.": (
            cut_at(np.roll(ended, -1, axis=0))
        ),
        "An episode's last step keeps its own error. Cut only what comes after it.": cut_at(
            ended, decay, errors * ~ended
        ),
        "One env's end doesn't end the others. Cut each column by its own flags.": cut_at(
            ended | ended.any(1)[:, None]
        ),
        "lam isn't used. Each step further off counts gamma * lam times less.": cut_at(ended, gamma),
        "gamma isn't used. Each step further off counts gamma * lam times less.": cut_at(ended, lam),
        "The numbers are right, but in reverse order.": right[::-1],
    }
    flags = {"terminated": terminated.astype(int), "truncated": truncated.astype(int)}
    compare(call(answer, *arguments), right, mistakes, described(errors=errors, gamma=gamma, lam=lam, **flags))


_NO_GRADIENT = (
    "The numbers are right, but no gradient gets through NumPy, and it can't run under tf.function. Use TensorFlow's "
    "functions for every step, such as tf.clip_by_value and tf.minimum."
)


def clipped_objective(answer: Answer) -> None:
    import tensorflow as tf

    rng = np.random.default_rng(0)
    cases = [(np.float32([0.5, 1.0, 1.5, 0.5, 1.05, 1.5]), np.float32([2, 2, 2, -1, -1, -1]), 0.2)]
    for kind, (size, clip) in enumerate([(128, 0.2), (101, 0.1), (1, 0.3), (128, 0.3), (128, 100.0)]):
        cases.append((np.float32(np.exp(rng.normal(0, 0.5, size))), np.float32(varied(rng, size, kind)), clip))
    for ratio, advantages, clip in cases:
        result = call(answer, tf.constant(ratio), tf.constant(advantages), clip)
        _compare_objective(result, ratio, advantages, clip)

    def slope(function: Answer, ratio: Any, advantages: Any, clip: float) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(ratio)
            objective = tf.reduce_mean(function(ratio, advantages, clip))
        return tape.gradient(objective, ratio, unconnected_gradients="zero")

    ratio, advantages, clip = cases[1]
    tensors = tf.constant(ratio), tf.constant(advantages)
    if not tf.is_tensor(result):
        raise Wrong(_NO_GRADIENT)
    if result.dtype != tf.float32:
        raise Wrong("The rest of the loss is float32, so this must be too.")
    try:
        found = tf.function(lambda *tensors: slope(answer, *tensors, clip))(*tensors)
    except Exception:
        raise Wrong(_NO_GRADIENT) from None
    if not is_same(found, slope(solutions.clipped_objective, *tensors, clip)):
        raise Wrong("The numbers are right, but their gradient isn't. Don't stop it anywhere: the clip does that.")


def _compare_objective(result: Any, ratio: np.ndarray, advantages: np.ndarray, clip: float) -> None:
    plain, clipped = ratio * advantages, np.clip(ratio, 1 - clip, 1 + clip) * advantages
    right = np.minimum(plain, clipped)
    mistakes = {
        "Nothing is clipped, so nothing stops the policy from running away.": plain,
        "That clips in both directions, so a step the wrong way is never undone. Take the minimum.": clipped,
        "Take the minimum of the two, not the maximum: the objective is pessimistic.": np.maximum(plain, clipped),
        "Multiply by the advantage before the minimum: a negative one turns the order round.": (
            np.minimum(ratio, np.clip(ratio, 1 - clip, 1 + clip)) * advantages
        ),
        "Clip the ratio around 1, between 1 − clip and 1 + clip.": (
            np.minimum(plain, np.clip(ratio, -clip, clip) * advantages)
        ),
        "Clip the ratio, and then multiply. Don't clip the product.": np.minimum(
            plain, np.clip(plain, 1 - clip, 1 + clip)
        ),
        "That is the loss. Return the objective, without the minus sign.": -right,
        "Return one value for each transition. The training step takes the mean.": (right.mean(), right.sum()),
        "That is the whole loss. Return the objective of each transition, with no mean and no minus sign: the "
        "training step adds both.": (-right.mean(), -right.sum()),
    }
    compare(result, right, mistakes, described(ratio=ratio, advantages=advantages, clip=clip))

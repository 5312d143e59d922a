"""The self-checks of lab 9."""

import itertools

import numpy as np

from labkit import solutions
from labkit.comparing import Answer, call, compare, described, varied


def steering(answer: Answer) -> None:
    rng = np.random.default_rng(0)
    small = np.float32([[0.13, 0.05, 0.5, 0.8, -0.3], [-0.9, -0.2, 1, 0.6, 0.1], [0.7, 0.3, 0.2, -1, 0.2]])
    for observations in (small, *(np.float32(rng.uniform(-0.6, 0.6, (rows, 5))) for rows in (1, 5, 200))):
        offset, heading, speed, bend, wind = observations.T
        free = speed * bend - wind - offset - 3 * heading
        changes = {
            "Steer against the wind: subtract it.": (wind, 2 * wind),
            "Steer back to the middle: subtract the offset.": (offset, 2 * offset),
            "Subtract 3 times the heading.": (2 * heading, 3 * heading, 6 * heading),
            "A faster car must turn faster. Add the bend times the speed.": (
                bend - speed * bend,
                -speed * bend,
                -2 * speed * bend,
            ),
        }
        mistakes = {hint: tuple(np.clip(free + each, -1, 1) for each in added) for hint, added in changes.items()}
        mistakes["The wheel turns only so far. Clip the result to between -1 and 1."] = (free,)
        mistakes["The limits are -1, for left, and 1, for right."] = (
            np.minimum(free, 1),
            np.maximum(free, -1),
            np.clip(free, 0, 1),
        )
        mistakes["The sign is reversed. Right is positive."] = (-np.clip(free, -1, 1),)
        right = solutions.steering(observations)
        compare(call(answer, observations), right, mistakes, described(observations=observations))


def nearest_distance(answer: Answer) -> None:
    rng = np.random.default_rng(0)
    for (rows, known_rows, width), kind in itertools.product([(4, 3, 2), (1, 5, 4), (3, 3, 3), (60, 40, 4)], range(3)):
        visited = np.float32(varied(rng, (rows, width), kind))
        known = np.float32(varied(rng, (known_rows, width), 0))
        differences = visited[:, None] - known
        distances = np.linalg.norm(differences, axis=2)
        mistakes = {
            "That is the squared distance. Take its square root.": distances.min(1) ** 2,
            "That gives a distance for each known row. Take the minimum over the other axis.": distances.min(0),
            "That is the distance to every known row. Keep the smallest for each visited one.": distances,
            "Take the nearest known row, not the farthest or the mean.": (distances.max(1), distances.mean(1)),
            "That is which row is nearest. Return how far it is: min, not argmin.": distances.argmin(1),
            "Return a distance for each visited row.": (distances.min(), distances.min(1).mean()),
            "Euclidean distance is the root of the summed squares of the differences.": (
                abs(differences).sum(2).min(1),
                abs(differences.sum(2)).min(1),
                distances.min(1) / np.sqrt(width),
            ),
            "That is the distance to the mean of the known rows, where there may be none.": (
                np.linalg.norm(visited - known.mean(0), axis=1)
            ),
        }
        compare(call(answer, visited, known), distances.min(1), mistakes, described(visited=visited, known=known))


def corrections(answer: Answer) -> None:
    def teacher(observations: np.ndarray) -> np.ndarray:
        observations = np.asarray(observations)
        return np.tanh(np.stack([observations[:, 0] - observations[:, 1], observations[:, -1] / 2], axis=1))

    rng = np.random.default_rng(0)
    for steps in (3, 1, 2, 200):
        observations = np.float32(varied(rng, (steps + 1, 5), 0) / 10)
        actions = np.float32(varied(rng, (steps, 2), 0) / 10)
        right = teacher(observations[:-1])
        mistakes = {
            "Those are the clone's own actions, from which it would learn nothing. Ask the teacher.": actions,
            "That is one action too many. None follows the last observation.": teacher(observations),
            "Those are a step late. Action t answers observation t, so leave out the last.": teacher(observations[1:]),
            "Return the teacher's action itself, not its difference from the clone's.": (
                right - actions,
                actions - right,
                abs(right - actions),
            ),
            "The clone's actions have no part in the answer. Take the teacher's alone.": (
                (right + actions) / 2,
                right + actions,
            ),
            "The teacher takes observations, not actions.": teacher(actions),
            "Every step needs its correction, not just one.": (right[:1], right[-1:], teacher(observations[-1:])),
            "Keep both the steering and the throttle.": (right[:, 0], right[:, :1]),
        }
        case = described(observations=observations, actions=actions)
        compare(call(answer, observations, actions, teacher), right, mistakes, case)

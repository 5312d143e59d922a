"""Lab 9's task: a car on a winding road."""

import math

import gymnasium as gym
import numpy as np

import nbrollout as nbr

_WIDTH, _HEIGHT = 240, 180
_CAR_ROW = 150
_PIXELS_ACROSS = 24
"""From the middle of the road to its edge."""
_PIXELS_ALONG = 6
"""For one unit of distance."""


class Road(nbr.CompiledEnv):
    """Each step pays the distance that the car has covered. Leaving the road ends the episode.

    An observation is the car's `offset` from the middle, where ±1 are the edges; its `heading`, in radians from the
    road's direction; its `speed`, from 0 to 1; the road's `bend`; and the `wind`. An action is the steering and the
    throttle. Right is positive everywhere. A bend of 1 at full speed turns as much as a steering or a wind of 1.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 15}  # noqa: RUF012
    observation_space = gym.spaces.Box(-2, 2, (5,))
    action_space = gym.spaces.Box(-1, 1, (2,))
    max_episode_steps = 200
    distance: float = 0.0
    offset: float = 0.0
    heading: float = 0.0
    speed: float = 0.0
    wind: float = 0.0
    long_phase: float = 0.0
    short_phase: float = 0.0

    def bend_at(self, distance: float) -> float:
        return 0.7 * math.sin(distance / 13 + self.long_phase) + 0.4 * math.sin(distance / 5 + self.short_phase)

    def start(self, rng: np.random.Generator) -> None:
        self.distance = 0.0
        self.offset = 0.0
        self.heading = 0.0
        self.speed = 0.5
        self.wind = 0.0
        self.long_phase = rng.uniform(0, 2 * math.pi)
        self.short_phase = rng.uniform(0, 2 * math.pi)

    def advance(self, action: np.ndarray, rng: np.random.Generator) -> tuple[float, bool]:
        turn = 0.08 * (float(action[0]) + self.wind - self.speed * self.bend_at(self.distance))
        self.heading = min(max(self.heading + turn, -1.5), 1.5)
        self.speed = min(max(self.speed + 0.03 * float(action[1]), 0.0), 1.0)
        self.offset += 0.25 * self.speed * math.sin(self.heading)
        covered = self.speed * math.cos(self.heading)
        self.distance += covered
        self.wind = 0.9 * self.wind + rng.uniform(-0.04, 0.04)
        return covered, abs(self.offset) > 1

    def observe(self, out: np.ndarray) -> None:
        out[0] = self.offset
        out[1] = self.heading
        out[2] = self.speed
        out[3] = self.bend_at(self.distance)
        out[4] = self.wind

    def render(self) -> np.ndarray:
        """The road from above, turned so that it points up where the car is."""
        ahead = (_CAR_ROW - np.arange(_HEIGHT)) / _PIXELS_ALONG
        directions = -0.08 * np.cumsum([self.bend_at(self.distance + each) for each in ahead]) / _PIXELS_ALONG
        middles = -0.25 * np.cumsum(directions - directions[_CAR_ROW]) / _PIXELS_ALONG
        across = (np.arange(_WIDTH) - _WIDTH / 2) / _PIXELS_ACROSS
        from_middle = abs(across - (middles - middles[_CAR_ROW])[:, None])
        frame = np.full((_HEIGHT, _WIDTH, 3), (120, 170, 100), np.uint8)
        frame[from_middle < 1.08] = (240, 240, 240)
        frame[from_middle < 1] = (75, 75, 80)
        frame[(from_middle < 0.05) & ((self.distance + ahead) % 5 < 2.5)[:, None]] = (240, 240, 240)

        right = (across - self.offset) * _PIXELS_ACROSS
        up = ahead[:, None] * _PIXELS_ALONG
        forward = up * math.cos(self.heading) + right * math.sin(self.heading)
        sideways = right * math.cos(self.heading) - up * math.sin(self.heading)
        frame[(forward > -7) & (abs(sideways) < (11 - forward) / 3)] = (255, 140, 0)
        return frame

"""Gymnasium's classic control tasks as compiled envs.

Floating-point arithmetic depends on its order and its precision. Both are chosen here to give Gymnasium's numbers.
"""

from math import cos, pi, sin
from typing import Any

import numpy as np

from nbrollout.envs.compiled.twin import GymnasiumTwin

Rng = np.random.Generator


def _clipped(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


def _single(value: float) -> float:
    """Rounds to float32, as Gymnasium's arithmetic does wherever a float32 action is part of it."""
    return np.float64(np.float32(value))


class CompiledCartPole(GymnasiumTwin):
    """A pole on a cart, after Barto, Sutton and Anderson (1983). The state is x, its rate, the angle and its rate."""

    state: np.ndarray = np.zeros(4)
    low: float = -0.05
    high: float = 0.05
    gravity: float
    masspole: float
    total_mass: float
    length: float
    polemass_length: float
    force_mag: float
    tau: float
    theta_threshold_radians: float
    x_threshold: float
    _sutton_barto_reward: bool

    def read(self, original: Any) -> None:
        super().read(original)
        self.masscart = original.masscart
        self.kinematics_integrator = original.kinematics_integrator

    def start(self, rng: Rng) -> None:
        for part in range(4):
            self.state[part] = rng.uniform(self.low, self.high)

    def advance(self, action: int, rng: Rng) -> tuple[float, bool]:
        state = self.state
        dt = self.tau
        sine = sin(state[2])
        cosine = cos(state[2])
        spin = state[3]
        force = self.force_mag if action == 1 else -self.force_mag
        push = (force + self.polemass_length * (spin * spin) * sine) / self.total_mass
        inertia = self.length * (4.0 / 3.0 - self.masspole * (cosine * cosine) / self.total_mass)
        angular = (self.gravity * sine - cosine * push) / inertia
        linear = push - self.polemass_length * angular * cosine / self.total_mass
        speed = state[1]
        new_speed = state[1] + dt * linear
        new_spin = spin + dt * angular
        is_euler = self.kinematics_integrator == "euler"
        state[0] += dt * (speed if is_euler else new_speed)
        state[2] += dt * (spin if is_euler else new_spin)
        state[1] = new_speed
        state[3] = new_spin
        has_fallen = abs(state[0]) > self.x_threshold or abs(state[2]) > self.theta_threshold_radians
        reward = 1.0
        if self._sutton_barto_reward:
            reward = -1.0 if has_fallen else 0.0
        return reward, has_fallen

    def observe(self, out: np.ndarray) -> None:
        for part in range(4):
            out[part] = self.state[part]


class CompiledPendulum(GymnasiumTwin):
    """A rod to swing up and hold upright. The state is its angle from the top, and that angle's rate."""

    state: np.ndarray = np.zeros(2)
    last_u: float = 0.0
    x_init: float = pi
    y_init: float = 1.0
    max_speed: float
    max_torque: float
    dt: float
    g: float
    m: float
    l: float  # noqa: E741

    def start(self, rng: Rng) -> None:
        self.state[0] = rng.uniform(-self.x_init, self.x_init)
        self.state[1] = rng.uniform(-self.y_init, self.y_init)
        self.last_u = 0.0

    def advance(self, action: np.ndarray, rng: Rng) -> tuple[float, bool]:
        angle = self.state[0]
        spin = self.state[1]
        torque = _single(_clipped(action[0], -self.max_torque, self.max_torque))
        self.last_u = torque
        effort = _single(_single(0.001) * np.float64(np.float32(torque) ** 2))
        cost = ((angle + pi) % (2 * pi) - pi) ** 2 + 0.1 * spin**2 + effort
        drive = _single(_single(3.0 / (self.m * self.l**2)) * torque)
        spin += (3 * self.g / (2 * self.l) * sin(angle) + drive) * self.dt
        self.state[1] = _clipped(spin, -self.max_speed, self.max_speed)
        self.state[0] += self.state[1] * self.dt
        return -cost, False

    def observe(self, out: np.ndarray) -> None:
        angle = self.state[0]
        out[0] = cos(angle)
        out[1] = sin(angle)
        out[2] = self.state[1]

    def show_on(self, original: Any) -> None:
        super().show_on(original)
        original.last_u = np.float32(self.last_u) if self._steps else None


class CompiledAcrobot(GymnasiumTwin):
    """Two links with a motor between them, after Sutton (1996). The state is both angles, and then both rates."""

    state: np.ndarray = np.zeros(4)
    low: float = -0.1
    high: float = 0.1
    dt: float
    torque_noise_max: float
    LINK_LENGTH_1: float
    LINK_MASS_1: float
    LINK_MASS_2: float
    LINK_COM_POS_1: float
    LINK_COM_POS_2: float
    LINK_MOI: float
    MAX_VEL_1: float
    MAX_VEL_2: float

    def start(self, rng: Rng) -> None:
        for part in range(4):
            self.state[part] = _single(rng.uniform(self.low, self.high))

    def advance(self, action: int, rng: Rng) -> tuple[float, bool]:
        torque = action - 1.0
        state = self.state
        dt = self.dt
        if self.torque_noise_max > 0:
            torque += rng.uniform(-self.torque_noise_max, self.torque_noise_max)
        # This is one step of the classic Runge-Kutta method.
        first = self.rates((0.0, 0.0, 0.0, 0.0), 0.0, torque)
        second = self.rates(first, dt / 2.0, torque)
        third = self.rates(second, dt / 2.0, torque)
        fourth = self.rates(third, dt, torque)
        for part in range(4):
            state[part] += dt / 6.0 * (first[part] + 2 * second[part] + 2 * third[part] + fourth[part])
        for part in range(2):
            while abs(state[part]) > pi:
                state[part] -= 2 * pi if state[part] > 0 else -2 * pi
        state[2] = _clipped(state[2], -self.MAX_VEL_1, self.MAX_VEL_1)
        state[3] = _clipped(state[3], -self.MAX_VEL_2, self.MAX_VEL_2)
        is_up = -cos(state[0]) - cos(state[1] + state[0]) > 1.0
        return 0.0 if is_up else -1.0, is_up

    def rates(self, slope: tuple[float, ...], time: float, torque: float) -> tuple[float, ...]:
        """The state's rate of change, at the point that it would reach by following `slope` for `time`."""
        upper = self.state[0] + time * slope[0]
        lower = self.state[1] + time * slope[1]
        upper_rate = self.state[2] + time * slope[2]
        lower_rate = self.state[3] + time * slope[3]
        m1 = self.LINK_MASS_1
        m2 = self.LINK_MASS_2
        length = self.LINK_LENGTH_1
        moment = self.LINK_MOI
        c1 = self.LINK_COM_POS_1
        c2 = self.LINK_COM_POS_2
        sine = sin(lower)
        cosine = cos(lower)
        inertia = m1 * c1**2 + m2 * (length**2 + c2**2 + 2 * length * c2 * cosine) + moment + moment
        coupling = m2 * (c2**2 + length * c2 * cosine) + moment
        lower_weight = m2 * c2 * 9.8 * cos(upper + lower - pi / 2.0)
        centrifugal = -m2 * length * c2 * lower_rate**2 * sine
        coriolis = 2 * m2 * length * c2 * lower_rate * upper_rate * sine
        upper_force = centrifugal - coriolis + (m1 * c1 + m2 * length) * 9.8 * cos(upper - pi / 2) + lower_weight
        drive = torque + coupling / inertia * upper_force - m2 * length * c2 * upper_rate**2 * sine - lower_weight
        lower_change = drive / (m2 * c2**2 + moment - coupling**2 / inertia)
        return upper_rate, lower_rate, -(coupling * lower_change + upper_force) / inertia, lower_change

    def observe(self, out: np.ndarray) -> None:
        for part in range(2):
            angle = self.state[part]
            if self._steps:
                out[2 * part] = cos(angle)
                out[2 * part + 1] = sin(angle)
            else:  # Gymnasium's first state is float32, and NumPy's sine of a float32 can differ in its last digit.
                out[2 * part] = np.cos(np.float32(angle))
                out[2 * part + 1] = np.sin(np.float32(angle))
            out[4 + part] = self.state[2 + part]


class CompiledMountainCar(GymnasiumTwin):
    """A weak car in a valley, after Moore (1990). The state is its position and its velocity."""

    state: np.ndarray = np.zeros(2)
    low: float
    high: float
    min_position: float
    max_position: float
    max_speed: float
    goal_position: float
    goal_velocity: float
    force: float = 0.0
    gravity: float = 0.0025

    def read(self, original: Any) -> None:
        super().read(original)
        # Here these two bound the starting position, as they do in Gymnasium's `options`. The original's attributes of
        # the same names bound the whole state, so the values just read are replaced.
        self.low = -0.6
        self.high = -0.4

    def start(self, rng: Rng) -> None:
        self.state[0] = rng.uniform(self.low, self.high)
        self.state[1] = 0.0

    def advance(self, action: Any, rng: Rng) -> tuple[float, bool]:
        change = (action - 1) * self.force - self.gravity * cos(3 * self.state[0])
        velocity = _clipped(self.state[1] + change, -self.max_speed, self.max_speed)
        position = _clipped(self.state[0] + velocity, self.min_position, self.max_position)
        self.state[0] = position
        self.state[1] = 0.0 if position == self.min_position and velocity < 0 else velocity
        return -1.0, position >= self.goal_position and self.state[1] >= self.goal_velocity

    def observe(self, out: np.ndarray) -> None:
        out[0] = self.state[0]
        out[1] = self.state[1]


class CompiledContinuousMountainCar(CompiledMountainCar):
    """The same car with a throttle, which costs fuel."""

    power: float

    def rounded(self, value: float) -> float:
        """Gymnasium keeps this state in float64 after a reset, and in float32 after a step."""
        return _single(value) if self._steps else value

    def advance(self, action: Any, rng: Rng) -> tuple[float, bool]:
        throttle = _single(action[0])
        fastest = self.rounded(self.max_speed)
        slope = _single(self.gravity * cos(self.rounded(3 * self.state[0])))
        change = _single(_single(_clipped(throttle, -1.0, 1.0) * _single(self.power)) - slope)
        velocity = _clipped(self.rounded(self.state[1] + change), -fastest, fastest)
        left = self.rounded(self.min_position)
        right = self.rounded(self.max_position)
        position = _clipped(self.rounded(self.state[0] + velocity), left, right)
        if position == left and velocity < 0:
            velocity = 0.0
        self.state[0] = _single(position)
        self.state[1] = _single(velocity)
        is_there = position >= self.rounded(self.goal_position) and velocity >= self.rounded(self.goal_velocity)
        return (100.0 if is_there else 0.0) - throttle**2 * 0.1, is_there

    def show_on(self, original: Any) -> None:
        super().show_on(original)
        original.state = self.state.astype(np.float32 if self._steps else np.float64)

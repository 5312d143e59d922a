"""The base of the built-in compiled envs, which take their spaces, settings and pictures from Gymnasium's own."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from nbrollout.envs.compiled.base import CompiledEnv, annotations_of


class GymnasiumTwin(CompiledEnv):
    """A compiled version of one of Gymnasium's envs, which is called the original.

    Its fields have the names of the original's attributes, so that `get_attr` and `set_attr` work on both alike.
    """

    _needs_checks = False  # The tests compare these envs with Gymnasium's, bit for bit.

    def __init__(self, spec: EnvSpec, render_mode: str | None) -> None:
        self.spec = spec
        self.max_episode_steps = spec.max_episode_steps
        self.render_mode = render_mode
        self._renderer: Any = None
        original = gym.make(spec).unwrapped
        self.observation_space = original.observation_space
        self.action_space = original.action_space
        # The first mode, "human", is left out. Gymnasium opens its window from `step`, which this env never calls.
        self.metadata = original.metadata | {"render_modes": original.metadata["render_modes"][1:]}
        if render_mode not in (None, *self.metadata["render_modes"]):
            raise ValueError(f"render_mode must be one of {self.metadata['render_modes']}, not {render_mode!r}.")
        self.read(original)

    def read(self, original: Any) -> None:
        """Takes the settings from Gymnasium's env, as that was made."""
        for name in annotations_of(type(self)):
            if getattr(original, name, None) is not None:
                setattr(self, name, getattr(original, name))

    def render(self) -> Any:
        if self.render_mode is None:
            raise ValueError('To render this env, make it with render_mode="rgb_array".')
        if self._renderer is None or self._steps == 0:
            if self._renderer is None:
                assert self.spec is not None
                self._renderer = gym.make(self.spec, render_mode=self.render_mode).unwrapped
            self._renderer.reset(seed=0)
        self.show_on(self._renderer)
        return self._renderer.render()

    def show_on(self, original: Any) -> None:
        """Gives Gymnasium's env the state that it needs to draw this one."""
        vars(original).update({name: getattr(self, name) for name in annotations_of(type(self))})

    def close(self) -> None:
        if self._renderer is not None:
            self._renderer.close()
            self._renderer = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_renderer": None}

"""The base of the built-in compiled envs, which run in the notebook or in a worker.

They take their spaces, settings and pictures from Gymnasium's own.
"""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from nbrollout.envs.compiled.base import CompiledEnv, annotations_of


class GymnasiumTwin(CompiledEnv):
    """Its fields have the names of the original's attributes, so that `get_attr` and `set_attr` work on both alike."""

    def __init__(self, spec: EnvSpec, render_mode: str | None) -> None:
        self.spec, self.max_episode_steps, self.render_mode = spec, spec.max_episode_steps, render_mode
        self._renderer: Any = None
        original = gym.make(spec).unwrapped
        self.observation_space, self.action_space = original.observation_space, original.action_space
        # Gymnasium opens its window from `step`, which this env never calls.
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
            self._renderer = self._renderer or gym.make(self.spec, render_mode=self.render_mode).unwrapped  # type: ignore[arg-type]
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

"""The loop that steps all of a worker's compiled envs, with the types of its arguments."""

import math
from typing import Any

import numba
import numpy as np
from numba import types

from nbrollout.envs.compiled.layout import Layout
from nbrollout.envs.compiled.numba_types import call_object_at, floats_at, not_none, uncounted


def array_type(dtype: Any, dimensions: int) -> Any:
    return types.Array(numba.from_dtype(np.dtype(dtype)), dimensions, "C")


def _sampler(entries: int) -> Any:
    """`entries` is the size of an observation. Loops of a known length compile sooner and run faster."""

    def sample(sampling: Any, step: int, rows: Any, t: int, actions: Any) -> bool:
        """Runs a network on `rows[t]`, and puts each env's highest logit plus noise in `actions[step]`.

        `sampling` has the addresses of the function that runs the network, of its input and of its output; the noise;
        and an array to keep the logits in. The last two have a row for each step. It returns False if some env's logits
        are no distribution.
        """
        inputs, logits, noise, kept = floats_at(sampling[1]), floats_at(sampling[2]), sampling[3], sampling[4]
        count, width = kept.shape[1:]
        for at in range(count):
            for entry in range(entries):
                inputs[at * entries + entry] = rows[t, at, entry]
        call_object_at(sampling[0])
        for at in range(count):
            best = -np.inf
            for action in range(width):
                kept[step, at, action] = logit = logits[at * width + action]
                score = logit + noise[step, at, action]
                if not score < np.inf:
                    return False
                if score > best:
                    best, actions[step, at] = score, action
            if best == -np.inf:
                return False
        return True

    return sample


def step_kernel(layout: Layout, record: Any) -> tuple[Any, Any]:
    """A function that takes steps with every env, and its signature. `StepArrays` says what the arrays hold."""
    name = layout.cls._number_in_info  # type: ignore[attr-defined]
    entries, mask_width = math.prod(layout.observation[1]), layout.mask_width
    has_masks, has_numbers, inlined = bool(mask_width), bool(name), numba.njit(inline="always")
    legal = inlined((lambda env, out: env.legal(out)) if has_masks else lambda env, out: None)
    number_in_info = inlined((lambda env: env[name]) if has_numbers else lambda env: 0.0)

    is_discrete = not layout.action[1] and np.dtype(layout.action[0]) == np.int64
    choose = inlined(_sampler(entries) if is_discrete else lambda sampling, step, rows, t, actions: False)

    def step_all(  # type: ignore[no-untyped-def]
        start, actions, sampling, autoreset, records,
        observations, rows, rewards, flags, masks, next_masks, numbers, finals, ends, counts,
    ):  # fmt: skip
        actions, observations, counts[2] = uncounted(actions), uncounted(observations), 0
        masks, next_masks = uncounted(masks), uncounted(next_masks)
        for step in range(len(actions)):
            t = start + step
            if sampling is not None and not choose(not_none(sampling), step, rows, t, actions):
                break
            after = observations[t + 1]
            for at in range(len(records)):
                env = records[at]
                if env._is_idle:
                    for entry in range(entries):
                        rows[t + 1, at, entry] = rows[t, at, entry]
                    continue
                for entry in range(entries):
                    rows[t + 1, at, entry] = 0
                counts[1] = at
                reward, terminated = env.advance(actions[step, at], env.np_random)
                env._steps += 1
                env._return += reward
                rewards[t, at], truncated = reward, 0 < env._limit <= env._steps
                env.observe(after[at])
                if has_numbers:
                    numbers[t, at] = number_in_info(env)
                if has_masks:
                    legal(env, next_masks[t, at])
                if not (terminated or truncated):
                    for action in range(mask_width):
                        masks[t + 1, at, action] = next_masks[t, at, action]
                    continue
                flags[0, t, at], flags[1, t, at], end = bool(terminated), truncated, counts[0]
                ends[end, 0], ends[end, 1], ends[end, 2], ends[end, 3] = t, at, env._return, env._steps
                counts[0], env._is_idle = end + 1, not autoreset
                if not autoreset:
                    continue
                for entry in range(entries):
                    finals[end, entry], rows[t + 1, at, entry] = rows[t + 1, at, entry], 0
                env._steps, env._return = 0, 0.0
                env.start(env.np_random)
                env.observe(after[at])
                if has_masks:
                    legal(env, masks[t + 1, at])
            counts[2] = step + 1
        return counts[0]

    (observed, observed_shape), (acted, action_shape), array = layout.observation, layout.action, array_type
    sampling = types.Tuple([types.uintp, types.uintp, types.uintp, array("f8", 3), array("f4", 3)])
    return step_all, (
        *(types.int64, array(acted, 2 + len(action_shape or ())), types.Optional(sampling)),
        *(types.boolean, types.Array(record, 1, "C")),
        *(array(observed, 2 + len(observed_shape)), array(observed, 3), array("f8", 2), array("?", 3)),
        *(array("i1", 3), array("i1", 3), array("f8", 2), array(observed, 2), array("f8", 2), array("i8", 1)),
    )

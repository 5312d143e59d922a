"""The compiled loop in which a worker plays `evaluate`'s jobs, for compiled envs and a plain dense network.

It takes one job at a time, so that the candidate's weights stay in the CPU's fastest cache from step to step.
"""

import math
from typing import Any

import numba
import numpy as np
from numba import types

from nbrollout.envs.compiled.kernels import array_type
from nbrollout.envs.compiled.numba_types import uncounted
from nbrollout.rollout.dense_kernel import UNSURE, choose, load


def compile_for(program: Any) -> Any:
    """`play` for the envs of a `Program`."""
    layout = program.layout
    (observed, shape), mask_width = layout.observation, layout.mask_width
    entries = math.prod(shape)
    legal = numba.njit(inline="always")((lambda env, out: env.legal(out)) if mask_width else lambda env, out: None)

    def play(  # type: ignore[no-untyped-def]
        job, choice, budget,
        owners, noise_rows, records, observations, masks, rows, rewards, lengths, noise,
        weights, own, layers, scales, scratch, scaling, first_action, is_masked,
    ):  # fmt: skip
        """Plays from this job on, and returns the job at which it stopped and the steps that it took.

        It stops after `budget` steps, or before a step whose action is too close to call. Unless `choice` is `UNSURE`,
        that is the action of the first step. `RunningJobs` and `DenseCandidates` say what the arrays hold.
        """
        observations, masks, noise = uncounted(observations), uncounted(masks), uncounted(noise)
        weights, own, layers = uncounted(weights), uncounted(own), uncounted(layers)
        scales, scratch, taken, loaded = uncounted(scales), uncounted(scratch), 0, -1
        while job < len(records):
            env = records[job]
            if env._is_idle or lengths[job] == rewards.shape[1]:
                job += 1
                continue
            if taken == budget:
                break
            if choice == UNSURE:
                if loaded != owners[job]:
                    loaded = owners[job]
                    load(weights[loaded], own, layers, scales, scratch)
                for entry in range(entries):
                    # This is `Scaling`'s arithmetic, with the same rounding.
                    value = np.float32(rows[job, entry] - scaling[0, entry]) - np.float32(scaling[1, entry])
                    value, limit = value * np.float32(scaling[2, entry]), np.float32(scaling[3, entry])
                    scratch[0, entry] = limit if value > limit else -limit if value < -limit else value
                mask = masks[job, : mask_width * is_masked]
                choice = choose(own, layers, scales, scratch, noise[lengths[job], noise_rows[job]], mask)
                if choice == UNSURE:
                    break
            rewards[job, lengths[job]], terminated = env.advance(choice + first_action, env.np_random)
            # Only a sum of modest whole numbers is the same in any order. NaN leaves the others to NumPy.
            reward = rewards[job, lengths[job]]
            env._return += reward if abs(reward) <= 1e6 and reward == int(reward) else np.nan
            lengths[job], taken, choice = lengths[job] + 1, taken + 1, UNSURE
            env._steps += 1
            env._is_idle = bool(terminated) or 0 < env._limit <= env._steps
            for entry in range(entries):
                rows[job, entry] = 0
            env.observe(observations[job])
            for action in range(mask_width):
                masks[job, action] = 0
            legal(env, masks[job])
        return job, taken

    signature = (
        *(types.int64, types.int64, types.int64, array_type("i8", 1), array_type("i8", 1)),
        *(types.Array(program.record, 1, "C"), array_type(observed, 1 + len(shape)), array_type("i1", 2)),
        *(array_type(observed, 2), array_type("f8", 2), array_type("i8", 1), array_type("f8", 3)),
        *(array_type("f4", 2), array_type("f4", 1), array_type("i8", 2), array_type("f8", 2), array_type("f4", 2)),
        *(array_type("f8", 2), types.int64, types.boolean),
    )
    return program.compiled(play, signature)

"""The compiled loop in which a worker plays `evaluate`'s jobs, for compiled envs and a plain dense network.

It takes one job at a time, so that the candidate's weights stay in the CPU's fastest cache from step to step.
"""

import functools
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from nbrollout.envs.compiled.dense_kernel import choose, load, uncounted
from nbrollout.envs.compiled.episode_arrays import (
    UNSURE,
    EnvCall,
    KernelNetwork,
    KernelPolicy,
    PlayedBlock,
    RunningJobs,
    Stretch,
)
from nbrollout.envs.compiled.interface import PYTHON_ERROR, REWARD, TERMINATED
from nbrollout.envs.compiled.storage import IS_IDLE, LIMIT, RETURN, STEPS


@intrinsic
def _call_move(typing_context: Any, address: Any, context: Any, record: Any, action: Any, row: Any, mask: Any) -> Any:
    """Calls a `Program`'s `move` with the addresses of these arrays."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        word = ir.IntType(64)
        arrays = [
            context.make_array(kind)(context, builder, each) for kind, each in zip(signature.args[1:], arguments[1:])
        ]
        function = builder.inttoptr(arguments[0], ir.PointerType(ir.FunctionType(word, [word] * len(arrays))))
        status = builder.call(function, [builder.ptrtoint(each.data, word) for each in arrays])
        with builder.if_then(builder.icmp_signed("==", status, word(PYTHON_ERROR)), likely=False):
            context.call_conv.return_exc(builder)
        return status

    return types.int64(types.int64, context, record, action, row, mask), generate


@functools.cache
def _play_for(entries: int) -> Any:
    """`play` for observations of this size. Loops of a known length compile sooner and run faster."""

    def play(
        stretch: Stretch,
        env: EnvCall,
        jobs: RunningJobs,
        block: PlayedBlock,
        noise: np.ndarray,
        policy: KernelPolicy,
        network: KernelNetwork,
    ) -> tuple[int, int, int]:
        """Returns the job at which it stopped, the steps that it took, and the status of the env's last step.

        It stops when the stretch's budget is spent, after a step whose status isn't 0, or before one whose action is
        too close to call. `noise` is added to the logits, and has the shape `[steps, starts, actions]`.
        """
        move, context, results = uncounted(env)
        _, owners, starts, records, totals, rows, masks = uncounted(jobs)
        _, rewards, lengths, actions = uncounted(block)
        candidates, scaling, first_action, is_masked = uncounted(policy)
        noise = uncounted(noise)
        network = uncounted(network)
        inputs = network.scratch[0]
        job, choice, budget = stretch
        taken = 0
        loaded = -1
        status = 0
        while job < len(records):
            step = lengths[job]
            if records[job, IS_IDLE] or step == rewards.shape[1]:
                job += 1
                continue
            if taken == budget:
                break
            if choice == UNSURE:
                if loaded != owners[job]:
                    loaded = owners[job]
                    load(candidates[loaded], network)
                for entry in range(entries):
                    # This is `Scaling`'s arithmetic, with the same rounding.
                    value = np.float32(rows[job, entry] - scaling[0, entry]) - np.float32(scaling[1, entry])
                    value = value * np.float32(scaling[2, entry])
                    limit = np.float32(scaling[3, entry])
                    inputs[entry] = limit if value > limit else -limit if value < -limit else value
                mask = masks[job, : masks.shape[1] if is_masked else 0]
                choice = choose(network, noise[step, starts[job]], mask)
                if choice == UNSURE:
                    break
            actions[job, step, 0] = choice + first_action
            status = _call_move(move, context, records[job], actions[job, step], rows[job], masks[job])
            reward = results[REWARD]
            rewards[job, step] = reward
            # Only a sum of modest whole numbers comes out the same in any order. Any other reward makes the total NaN,
            # which tells the caller to add the rewards up with NumPy, as the Python loop does.
            totals[job, RETURN] += reward if abs(reward) <= 1e6 and reward == int(reward) else np.nan
            records[job, IS_IDLE] = context[TERMINATED] != 0 or records[job, STEPS] >= records[job, LIMIT]
            lengths[job] += 1
            taken += 1
            choice = UNSURE
            if status:
                break
        return job, taken, status

    return numba.njit(nogil=True, no_cfunc_wrapper=True)(play)


def compile_for(entries: int, arguments: tuple[Any, ...]) -> Any:
    """`play` as machine code, for arguments of the same types as these."""
    play = _play_for(entries)
    play.compile(tuple(map(numba.typeof, arguments)))
    return play

"""The self-checks of lab 7."""

import itertools

import numpy as np

from labkit import solutions
from labkit.comparing import Answer, call, compare, described, varied


def q_target(answer: Answer) -> None:
    rng = np.random.default_rng(0)
    for actions, kind, terminated in itertools.product((4, 2, 1, 9), range(4), (False, True)):
        reward, next_q = float(varied(rng, (), kind)), varied(rng, actions, kind)
        gamma, best = (0.9, 0.5, 0.99, 1.0)[kind], next_q.max()
        future = gamma * (not terminated)
        mistakes = {
            "After termination there is nothing more to earn. The target is the reward alone.": reward + gamma * best,
            "That leaves out the future. Unless terminated, add the best next value, also if all are negative.": reward,
            "~ is for arrays: on a plain bool, ~False is -1. Write (not terminated).": reward - gamma * best,
            "A step that terminates still has its reward.": future * best,
            "That adds the best action's number. Add its value: max, not argmax.": reward + future * next_q.argmax(),
            "That is the value of random play. Q-learning assumes the best next action.": reward
            + future * next_q.mean(),
            "Take the highest next value, also if all are negative.": (
                reward + future * next_q.min(),
                reward + future * abs(next_q).max(),
                reward + future * max(best, 0),
            ),
            "The next value isn't discounted. Multiply it by gamma.": reward + best,
            "Only the future is discounted. The reward counts in full.": gamma * (reward + best),
            "That is a target for each next action. Use only the best one.": reward + future * next_q,
        }
        case = described(reward=reward, next_q=next_q, terminated=terminated, gamma=gamma)
        right = solutions.q_target(reward, next_q, terminated, gamma)
        compare(call(answer, reward, next_q, terminated, gamma), right, mistakes, case)


def epsilon_at(answer: Answer) -> None:
    for (steps, start, end), share in itertools.product(
        [(1000, 1.0, 0.1), (8000, 0.5, 0.02), (7, 0.8, 0.0), (30, 0.2, 0.2)], (0.3, 0, 0.6, 0.99, 1.05, 1, 5)
    ):
        step = round(share * steps)
        done = step / steps
        mistakes = {
            "It must stay at end once steps have passed. Limit the share that is done to 1.": start
            + (end - start) * done,
            "That rises from end to start. It should begin at start.": end + (start - end) * done,
            "That falls towards 0, and reaches end too soon. Fall by start − end in all.": (
                start * (1 - done),
                max(end, start * (1 - done)),
                start - done,
            ),
            "That is still at start. It should fall a little at every step: see that you divide with / and not //, and "
            "that the limit is end, not start.": start,
            "That is at end from the first step. The limit is the wrong way round.": end,
            "That falls by a factor at each step. Fall in a straight line.": start * (end / start) ** done,
        }
        case = described(step=step, steps=steps, start=start, end=end)
        compare(call(answer, step, steps, start, end), solutions.epsilon_at(step, steps, start, end), mistakes, case)


def double_q_targets(answer: Answer) -> None:
    rng = np.random.default_rng(0)
    for (rows, actions), kind in itertools.product([(5, 3), (2, 2), (1, 4), (4, 4), (300, 2), (60, 10)], range(3)):
        rewards, terminated = varied(rng, rows, kind), (np.arange(rows) + kind) % 4 == 3
        next_q = varied(rng, (rows, actions), kind) + np.arange(actions) / 1e3
        slow_q, gamma = varied(rng, (rows, actions), kind), (0.9, 0.5, 1.0)[kind]
        picked, future = next_q.argmax(1), gamma * ~terminated
        value = slow_q[np.arange(rows), picked]
        mistakes = {
            "That is plain DQN: the slow network both picks and values. Let next_q pick.": rewards
            + future * slow_q.max(1),
            "slow_q isn't used. It says what the picked action is worth.": rewards + future * next_q.max(1),
            "The roles are swapped: next_q picks the action, and slow_q values it.": (
                rewards + future * next_q[np.arange(rows), slow_q.argmax(1)]
            ),
            "A terminated row still counts its future. There is nothing more to earn.": rewards + gamma * value,
            "The mask is inside out: keep the future where terminated is False.": rewards + gamma * terminated * value,
            "A row that terminates still has its reward.": ~terminated * (rewards + gamma * value),
            "The future isn't discounted. Multiply it by gamma.": rewards + ~terminated * value,
            "That adds the action's number. Look up its value in slow_q.": rewards + future * picked,
            "slow_q[:, picked] gives every row every pick. Index with np.arange(len(picked)) in place of the colon.": (
                rewards + future * slow_q[:, picked]
            ),
        }
        case = described(rewards=rewards, next_q=next_q, slow_q=slow_q, terminated=terminated, gamma=gamma)
        compare(call(answer, rewards, next_q, slow_q, terminated, gamma), rewards + future * value, mistakes, case)

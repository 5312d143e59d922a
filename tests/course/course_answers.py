"""Answers that students give to each exercise, right and wrong, and the functions that some of them call."""

import itertools
import time  # noqa: F401  Answers use it.

import numpy as np


def backwards(errors, cut, decay):
    rows = itertools.accumulate(
        zip(errors[::-1], cut[::-1]), lambda later, row: row[0] + decay * ~row[1] * later, initial=0
    )
    return np.array(list(rows)[:0:-1])


def forwards(errors, cut, decay, start):
    """The recursion with its loop the wrong way round, over an array that begins as `start`."""
    result = np.array(start, float)
    for t in range(len(errors)):
        result[t] = errors[t] + decay * ~cut[t] * (result[t + 1] if t + 1 < len(errors) else 0)
    return result


def tried(board, wins):
    """The empty squares on which a 1 gives a board for which `wins` is true."""
    return [at for at in range(9) if not board.flat[at] and wins(board + (np.arange(9) == at).reshape(3, 3))]


def straight(board):
    return 3 in [*board.sum(0), *board.sum(1)]


def won(board):
    return straight(board) or 3 in (board.trace(), board[::-1].trace())


def softmax(scores, axis=1):
    return np.exp(scores) / np.exp(scores).sum(axis, keepdims=True)


def timed(pool, steps, clock):
    began = clock()
    pool.collect(steps)
    return clock() - began


# Each answer is what a student writes in place of the dots. None marks one that is right.
SUMS = "np.array([sum({} for k in range(t, len(rewards))) for t in range(len(rewards))])"
TOP = "(e := candidates[np.argsort(-returns)[:count]])"
WORTH = "slow_q[np.arange(len(rewards)), next_q.argmax(1)]"
GATHERED = "tf.gather({}, tf.argmax(next_q, 1), batch_dims=1)"
STEERS = "(o := observations.T)[2] * o[3] - o[4] - o[0] - 3 * o[1]"
APART = "np.linalg.norm(visited[:, None] - known, axis=-1)"
CLIP = "tf.clip_by_value(ratio, 1 - clip, 1 + clip)"
ANSWERS = {
    "sample_population": {
        "[mean + std * rng.standard_normal(len(mean)) for _ in range(size)]": None,
        "rng.multivariate_normal(mean, np.diag(std**2), size)": None,
        "rng.normal(mean, std, (size, 3))": "ValueError",
        "rng.normal(mean, std, (6000, len(mean)))": "For 1 candidates",
        "mean + std * rng.uniform(-(3**0.5), 3**0.5, (size, len(mean)))": "isn't Gaussian",
        "mean + std.mean() * rng.normal(size=(size, len(mean)))": "scale standard normal noise",
        "rng.normal(mean, std, (size, mean.size))": None,
        "np.array([rng.normal(mean, std) for _ in range(size)])": None,
        "rng.normal(mean, std, (size, len(mean))).T": "a row to each candidate",
        "np.random.normal(mean, std, (size, len(mean)))": "not from np.random",
        "np.random.default_rng(0).normal(mean, std, (size, len(mean)))": "the rng given",
        "np.tile(rng.normal(mean, std), (size, 1))": "all the candidates are the same",
        "mean + std * rng.random((size, len(mean)))": "centred",
        "std * rng.normal(size=(size, len(mean)))": "centred",
        "rng.multivariate_normal(mean, np.diag(std), size)": "not a variance",
        "mean + rng.normal(size=(size, len(mean)))": "scale standard normal noise",
        "mean + std * rng.normal(size=(size, 1))": "move together",
    },
    "refit": {
        f"[{TOP}.mean(0).tolist(), e.std(0).tolist()]": None,
        "np.array([(e := candidates[np.argpartition(returns, -count)[-count:]]).mean(0), e.std(0)])": None,
        "(e := candidates[np.argsort(abs(returns))[:count]]).mean(0), e.std(0)": "not by their size",
        "(e := candidates[np.argsort(-abs(returns))[:count]]).mean(0), e.std(0)": "not by their size",
        "(e := candidates[returns >= np.sort(returns)[-count]]).mean(0), e.std(0)": "tied returns",
        "(e := candidates[[list(returns).index(r) for r in sorted(returns)[-count:]]]).mean(0), e.std(0)": "tied",
        f"{TOP}.mean(0), e.std(0)": None,
        f"{TOP}.mean(0), e.std(0, ddof=1)": None,
        "(e := candidates[np.argsort(returns)[:count]]).mean(0), e.std(0)": "worst candidates",
        "candidates.mean(0), candidates.std(0)": "all the candidates",
        f"{TOP}.mean(), e.std()": "axis=0",
        f"{TOP}.mean(1), e.std(1)": "axis=0",
        f"{TOP}.mean(0), e.std()": "axis=0",
        f"{TOP}.mean(0), e.var(0)": "variance",
        f"{TOP}.mean(0), candidates.std(0)": "never narrow",
        f"{TOP}.mean(0)": "two arrays",
        "(e := candidates[np.argsort(-returns)[:3]]).mean(0), e.std(0)": "count=2",
        "returns.sort(), 0": "changes an array",
    },
    "standard_error": {
        "float(np.sqrt(np.cov(returns) / returns.size))": None,
        "(sum((r - returns.mean()) ** 2 for r in returns) / (len(returns) - 1) / len(returns)) ** 0.5": None,
        "returns.std(ddof=1) / np.sqrt(len(returns) - 1)": "inside s only",
        "2 * returns.std(ddof=1) / np.sqrt(len(returns))": "error bar",
        "abs(returns).std(ddof=1) / np.sqrt(len(returns))": "should be",
        "returns.std(ddof=1) / np.sqrt(5)": "should be",
        "np.sqrt(returns.var() / (len(returns) - 1))": None,
        "returns.std()": "one episode",
        "returns.std(ddof=1) / len(returns)": "square root of n",
        "returns.std() / np.sqrt(len(returns))": "ddof=1",
        "returns.var(ddof=1) / len(returns)": "take its square root",
        "returns": "should be one number",
        "None": "return statement",
        "'three'": "should be a number",
        "np.nan": "is nan",
        "retruns.std()": "NameError",
    },
    "rewards_to_go": {
        "list(itertools.accumulate(rewards[::-1], lambda g, r: r + gamma * g))[::-1]": None,
        "np.cumsum((rewards * (p := gamma ** np.arange(len(rewards))))[::-1])[::-1] / p": None,
        "list(itertools.accumulate(np.float32(rewards[::-1]), lambda g, r: r + np.float32(gamma) * g))[::-1]": None,
        "forwards(rewards, rewards != rewards, gamma, rewards)": "start from the end",
        "forwards(rewards, rewards != rewards, gamma, 0 * rewards)": "start from the end",
        "rewards * gamma ** np.arange(len(rewards))": "doesn't add up",
        "backwards(rewards, rewards != rewards, gamma).astype(int)": "should be",
        "backwards(rewards, rewards == 0, gamma)": "should be",
        "backwards(rewards, rewards != rewards, 0.5)": "should be",
        SUMS.format("gamma ** (k - t) * rewards[k]"): None,
        SUMS.format("gamma ** (k - t) * rewards[k]") + ".tolist()": None,
        SUMS.format("gamma ** (k - t) * rewards[k]") + "[::-1]": "reverse order",
        SUMS.format("gamma ** k * rewards[k]"): "episode's start",
        SUMS.format("gamma ** (k - t + 1) * rewards[k]"): "counts in full",
        "np.cumsum(rewards[::-1])[::-1]": "gamma isn't used",
        "list(itertools.accumulate(rewards, lambda g, r: r + gamma * g))": "sums the past",
        "sum(gamma**t * r for t, r in enumerate(rewards))": "whole episode",
    },
    "td_errors": {
        "np.where(terminated, rewards, rewards + gamma * next_values) - values": None,
        "(rewards - values + gamma * next_values * np.logical_not(terminated)).tolist()": None,
        "rewards - values if terminated else rewards + gamma * next_values - values": "np.where",
        "rewards + gamma * (not terminated.any()) * next_values - values": "doesn't end the others",
        "~terminated * (rewards + gamma * next_values) - values": "mask only next_values",
        "rewards + gamma * (True - terminated) * next_values - values": "~flags",
        "abs(rewards + gamma * ~terminated * next_values - values)": "should be",
        "rewards + gamma * (~terminated * next_values).clip(0) - values": "should be",
        "rewards + gamma * (1 - terminated) * next_values - values": None,
        "rewards + gamma * ~(terminated | truncated) * next_values - values": "truncated step lost",
        "rewards + gamma * next_values - values": "terminated step still",
        "rewards + gamma * ~truncated * next_values - values": "swapped",
        "rewards + gamma * (truncated | ~terminated) * next_values - values": "both flags",
        "rewards + gamma * terminated * next_values - values": "inside out",
        "rewards + ~terminated * next_values - values": "isn't discounted",
        "rewards + gamma * ~terminated * next_values": "the target",
        "values - rewards - gamma * ~terminated * next_values": "sign",
    },
    "advantages_from": {
        "backwards(errors, np.logical_or(terminated, truncated), gamma * lam).tolist()": None,
        "backwards(errors, terminated + truncated, lam * gamma).astype('float32')": None,
        "forwards(errors, terminated | truncated, gamma * lam, errors)": "start from the end",
        "forwards(errors, terminated | truncated, gamma * lam, 0 * errors)": "start from the end",
        "backwards(errors[::-1], (terminated | truncated)[::-1], gamma * lam)[::-1]": "start from the end",
        "backwards(errors, terminated or truncated, gamma * lam)": "np.where",
        "backwards(errors, terminated & truncated, gamma * lam)": "both flags",
        "backwards(errors, terminated ^ truncated, gamma * lam)": "should be",
        "backwards(errors * ~(e := terminated | truncated), e, gamma * lam)": "keeps its own error",
        "backwards(errors, terminated | truncated, gamma * lam)": None,
        "backwards(errors, terminated, gamma * lam)": "past a truncated step",
        "backwards(errors, truncated, gamma * lam)": "past a terminated step",
        "backwards(errors, errors != errors, gamma * lam)": "never stops",
        "backwards(errors, np.roll(terminated | truncated, -1, 0), gamma * lam)": "one step early",
        "backwards(errors, terminated | truncated, gamma)": "lam isn't used",
        "backwards(errors, terminated | truncated, lam)": "gamma isn't used",
    },
    "clipped_objective": {
        "advantages * tf.where(advantages > 0, tf.minimum(ratio, 1 + clip), tf.maximum(ratio, 1 - clip))": None,
        f"tf.reduce_min([ratio * advantages, {CLIP} * advantages], axis=0)": None,
        "tf.minimum(ratio * advantages, np.clip(ratio, 1 - clip, 1 + clip) * advantages)": "gets through NumPy",
        f"-tf.reduce_mean(tf.minimum(ratio * advantages, {CLIP} * advantages))": "no mean and no minus sign",
        f"min(ratio * advantages, {CLIP} * advantages)": "tf.minimum",
        f"tf.stop_gradient(tf.minimum(ratio * advantages, {CLIP} * advantages))": "their gradient isn't",
        "tf.minimum(ratio * advantages, tf.clip_by_value(ratio, 0.8, 1.2) * advantages)": "should be",
        f"-tf.maximum(-ratio * advantages, -{CLIP} * advantages)": None,
        "ratio * advantages": "nothing is clipped",
        f"{CLIP} * advantages": "both directions",
        f"tf.maximum(ratio * advantages, {CLIP} * advantages)": "not the maximum",
        f"tf.minimum(ratio, {CLIP}) * advantages": "before the minimum",
        "tf.minimum(ratio * advantages, tf.clip_by_value(ratio, -clip, clip) * advantages)": "around 1",
        f"-tf.minimum(ratio * advantages, {CLIP} * advantages)": "minus sign",
        f"tf.reduce_mean(tf.minimum(ratio * advantages, {CLIP} * advantages))": "each transition",
        f"np.minimum(ratio * advantages, {CLIP} * advantages)": "no gradient",
    },
    "throughput": {
        "(pool.collect(steps), t := clock(), pool.collect(steps).rewards.size / (clock() - t))[-1]": None,
        "pool.reset() or steps * pool.num_envs / timed(pool, steps, clock)": None,
        "(pool.reset(seed=0), t := clock(), (b := pool.collect(steps)).steps * b.num_envs / (clock() - t))[-1]": None,
        "pool.collect(1) and timed(pool, steps, clock) / steps / pool.num_envs": "turn it over",
        "pool.collect(1) and -steps * pool.num_envs / timed(pool, steps, clock)": "negative",
        "pool.collect(1) and steps * 4 / timed(pool, steps, clock)": "should be",
        "pool.collect(1) and 50 * pool.num_envs / timed(pool, 50, clock)": "should be",
        "pool.collect(1) and steps * pool.num_workers / timed(pool, steps, clock)": "num_envs",
        "pool.collect(1) and steps * pool.num_envs // timed(pool, steps, clock)": "should be",
        "(pool.reset(), t := clock(), pool.reset(), pool.collect(steps).rewards.size / (clock() - t))[-1]": "besides",
        "(pool.collect(1), steps * pool.num_envs / timed(pool, steps, clock), pool.close())[1]": "closed",
        "pool.collect(1) and steps * pool.num_envs / timed(pool, steps, clock)": None,
        "steps * pool.num_envs / min(timed(pool, steps, clock) for _ in range(3))": None,
        "steps * pool.num_envs / timed(pool, steps, clock)": "first call",
        "pool.collect(1) and steps / timed(pool, steps, clock)": "num_envs",
        "pool.collect(1) and timed(pool, steps, clock)": "time taken",
        "pool.collect(1) and timed(pool, steps, time.perf_counter)": "clock()",
    },
    "speedup": {
        "(1 - share * (1 - 1 / workers)) ** -1": None,
        "np.reciprocal(np.sum([1 - share, share / workers]))": None,
        "workers": "learner's part",
        "share * workers": "not speeds",
        "1 / (1 - share)": "endless workers",
        "1 / (1 - share + share // workers)": "endless workers",
        "1 / (1 - share + share / 4)": "should be",
        "round(1 / (1 - share + share / workers), 1)": "should be",
        "100 / (1 - share + share / workers)": "should be",
        "1 / (1 - share) + share / workers": "should be",
        "workers / (share + workers * (1 - share))": None,
        "1 - share + share / workers": "the new time",
        "1 / (share + (1 - share) / workers)": "the rest stays",
        "1 / (share / workers)": "learner's part",
        "1 - share + share * workers": "not speeds",
    },
    "leak_per_step": {
        "(c := np.cov(steps[-(len(steps) // 2) :], memory[-(len(steps) // 2) :]))[0, 1] / c[0, 0]": None,
        "np.mean((np.diff(memory) / np.diff(steps))[len(steps) // 2 :])": None,
        "np.polyfit(steps[6:], memory[6:], 1)[0]": "should be",
        "np.polyfit(steps[: (h := len(steps) // 2)], memory[:h], 1)[0]": "earlier half",
        "np.polyfit(steps[(h := len(steps) // 2) :], memory[h:], 1)": "slope alone",
        "np.polyfit(steps[(h := len(steps) // 2) :], memory[h:], 1)[1]": "slope alone",
        "abs(np.polyfit(steps[(h := len(steps) // 2) :], memory[h:], 1)[0])": "should be -50",
        "memory[-1] - memory[len(steps) // 2]": "growth in all",
        "(memory[-1] - memory[-2]) / (steps[-1] - steps[-2])": "in jumps",
        "(memory[-1] - memory[len(steps) // 2]) / (steps[-1] - steps[len(steps) // 2])": None,
        "np.polyfit(steps, memory, 1)[0]": "warm-up",
        "(memory[-1] - memory[0]) / (steps[-1] - steps[0])": "warm-up",
        "np.diff(memory[6:]).mean()": "per reading",
        "memory[-1] / steps[-1]": "a slope",
        "np.polyfit(memory[6:], steps[6:], 1)[0]": "steps per byte",
    },
    "q_target": {
        "reward + gamma * (1 - terminated) * max(next_q)": None,
        "np.where(terminated, reward, reward + gamma * next_q[next_q.argmax()])": None,
        "reward + (0 if terminated else gamma * sorted(next_q)[-1])": None,
        "reward + gamma * next_q.max()": "nothing more to earn",
        "reward + gamma * terminated * next_q.max()": "leaves out the future",
        "reward + gamma * ~terminated * next_q.max()": "on a plain bool",
        "0 if terminated else reward + gamma * next_q.max()": "still has its reward",
        "reward + gamma * (not terminated) * next_q.argmax()": "not argmax",
        "reward + gamma * (not terminated) * next_q.mean()": "random play",
        "reward + gamma * (not terminated) * next_q.min()": "highest",
        "reward + gamma * (not terminated) * max(0, *next_q)": "all are negative",
        "reward + (not terminated) * next_q.max()": "isn't discounted",
        "gamma * (reward + (not terminated) * next_q.max())": "counts in full",
        "reward + gamma * (not terminated) * next_q": "only the best",
        "reward + 0.9 * (not terminated) * next_q.max()": "should be",
    },
    "epsilon_at": {
        "np.interp(step, [0, steps], [start, end])": None,
        "max(end, start - (start - end) * step / steps)": None,
        "end if step >= steps else np.linspace(start, end, steps + 1)[step]": None,
        "start + (end - start) * step / steps": "stay at end",
        "max(0, start + (end - start) * step / steps)": "stay at end",
        "np.interp(step, [0, steps], [end, start])": "begin at start",
        "max(end, start * (1 - step / steps))": "too soon",
        "max(end, start - step / steps)": "too soon",
        "start + (end - start) * min(step // steps, 1)": "not //",
        "max(start, start - (start - end) * step / steps)": "the limit is end, not start",
        "np.float32(np.interp(step, [0, steps], [start, end]))": None,
        "min(end, start - (start - end) * step / steps)": "wrong way round",
        "max(end, start * (end / start) ** (step / steps))": "straight line",
        "max(end, 1 - (1 - end) * step / steps)": "should be",
        "np.interp(step, [0, steps - 1], [start, end])": "should be",
        "np.interp(step % steps, [0, steps], [start, end])": "should be",
        "np.linspace(start, end, steps)": "one number",
    },
    "double_q_targets": {
        f"rewards + gamma * ~terminated * {WORTH}": None,
        "[r + gamma * (not t) * s[q.argmax()] for r, q, s, t in zip(rewards, next_q, slow_q, terminated)]": None,
        "rewards + gamma * (1 - terminated) * (slow_q * np.eye(slow_q.shape[1])[next_q.argmax(-1)]).sum(-1)": None,
        f"rewards + gamma * (1 - tf.cast(terminated, tf.float32)) * {GATHERED.format('slow_q')}": None,
        f"rewards + gamma * (1 - tf.cast(terminated, tf.float64)) * {GATHERED.format('slow_q')}": None,
        f"rewards + gamma * (1 - tf.cast(terminated, tf.float32)) * {GATHERED.format('next_q')}": "slow_q isn't used",
        "rewards + gamma * ~terminated * slow_q.max(1)": "plain DQN",
        "rewards + gamma * ~terminated * next_q.max(1)": "slow_q isn't used",
        "rewards + gamma * ~terminated * next_q[range(len(rewards)), slow_q.argmax(1)]": "swapped",
        f"rewards + gamma * {WORTH}": "nothing more to earn",
        f"rewards + gamma * terminated * {WORTH}": "inside out",
        f"~terminated * (rewards + gamma * {WORTH})": "still has its reward",
        f"rewards + ~terminated * {WORTH}": "isn't discounted",
        "rewards + gamma * ~terminated * next_q.argmax(1)": "action's number",
        "rewards + gamma * ~terminated * slow_q[:, next_q.argmax(1)]": "every pick",
        f"rewards if terminated else rewards + gamma * {WORTH}": "np.where",
        "rewards + gamma * ~terminated * np.minimum(next_q, slow_q).max(1)": "should be",
        f"(rewards + gamma * ~terminated * {WORTH})[:, None]": "should have shape",
    },
    "masked_chances": {
        "[np.exp(row) * legal / np.exp(row[legal]).sum() for row, legal in zip(logits, mask)]": None,
        "softmax(logits - 1e9 * ~mask)": None,
        "(p := softmax(logits) * mask) / p.sum(1)[:, None]": None,
        "(p := np.exp(logits) * mask) / (p.sum(1, keepdims=True) + 1e-8)": None,
        "softmax(np.where(mask, logits, -np.inf).astype('float32'))": None,
        "tf.nn.softmax(logits - 1e9 * tf.cast(~mask, tf.float32))": None,
        "softmax(np.where(mask, logits, -100))": "small, but not 0",
        "softmax(logits + np.log(mask + 1e-12))": "small, but not 0",
        "softmax(logits)": "mask isn't used",
        "softmax(logits * mask)": "ordinary score",
        "softmax(logits * mask) * mask": "ordinary score",
        "softmax(logits) * mask": "add up to 1",
        "np.exp(logits) * mask": "add up to 1",
        "softmax(logits - 1e9 * mask)": "inside out",
        "softmax(np.where(mask, logits, -np.inf), None)": "axis=1",
        "mask / mask.sum(1, keepdims=True)": "logits aren't used",
        "np.where(mask, logits, -np.inf)": "still logits",
        "softmax(np.where(mask, logits, -10))": "should be",
        "(p := np.exp(logits) * mask) / p.sum(1)": "ValueError",
        "(p := logits * mask) / p.sum(1, keepdims=True)": "should be",
    },
    "winning_move": {
        "float([-1, *tried(board, won)][-1])": None,
        "next(iter(tried(board, won)), -1)": None,
        "np.array(max(tried(board, won), default=-1))": None,
        "min(tried(board, straight), default=-1)": "completes a diagonal",
        "min(tried(board, lambda b: 3 in b.sum(1)), default=-1)": "completes a",
        "min(tried(board, lambda b: straight(b) or b.trace() == 3), default=-1)": "completes a diagonal",
        "min(tried(-board, won), default=-1)": "For board",
        "min(tried(board, won) or tried(-board, won), default=-1)": "opponent's line",
        "min(tried(board.T, won), default=-1)": "For board",
        "min(tried(board, won), default=0)": "return -1",
        "min(tried(board, won), default=-2) + 1": "For board",
        "min(tried(board, won), default=None)": "or -1 if there is none",
        "min(tried(abs(board), won), default=-1)": "completes no line",
        "divmod(min(tried(board, won), default=-1), 3)": "3 * row + column",
        "bool(tried(board, won))": "return -1",
    },
    "outcome_shares": {
        "[list(returns).count(each) / len(returns) for each in (1, 0, -1)]": None,
        "np.bincount((1 - returns).astype(int), minlength=3) / returns.size": None,
        "(w := np.mean(returns == 1)), 1 - w - (x := np.mean(returns == -1)), x": None,
        "[np.sum(returns == each) for each in (1, 0, -1)]": "counts",
        "[100 * np.mean(returns == each) for each in (1, 0, -1)]": "percentages",
        "[np.mean(returns == each) for each in (-1, 0, 1)]": "the order",
        "[np.mean(returns == each) for each in (1, -1, 0)]": "the order",
        "np.mean(returns >= 0), np.mean(returns == 0), np.mean(returns < 0)": "counted twice",
        "np.mean(returns > 0), np.mean(returns == 0), np.mean(returns <= 0)": "counted twice",
        "returns.clip(0).mean(), np.mean(returns == 0), returns.clip(None, 0).mean()": "never negative",
        "returns.mean()": "cancel",
        "np.unique(returns, return_counts=True)[1][::-1] / len(returns)": "should have shape",
        "np.mean(returns > 0), np.mean(returns < 0)": "should have shape",
        "[np.sum(returns == each) / 7 for each in (1, 0, -1)]": "should be",
        "{'won': np.mean(returns > 0)}": "array of numbers",
    },
    "steering": {
        "[max(-1, min(1, v * b - w - y - 3 * h)) for y, h, v, b, w in observations]": None,
        "(observations @ [-1, -3, 0, 0, -1] + observations[:, 2:4].prod(1)).clip(-1, 1)": None,
        f"np.clip({STEERS}, -1, 1)": None,
        STEERS: "clip the result",
        f"np.clip({STEERS}, 0, 1)": "the limits are",
        f"np.minimum({STEERS}, 1)": "the limits are",
        f"-np.clip({STEERS}, -1, 1)": "sign",
        f"np.clip({STEERS} + o[4], -1, 1)": "against the wind",
        f"np.clip({STEERS} + 2 * o[0], -1, 1)": "subtract the offset",
        f"np.clip({STEERS} + 2 * o[1], -1, 1)": "3 times the heading",
        f"np.clip({STEERS.replace('[2] * o[3]', '[3]')}, -1, 1)": "times the speed",
        f"np.clip({STEERS.replace('.T', '')}, -1, 1)": "IndexError",
        f"max(-1, min(1, {STEERS}))": "np.minimum",
        f"np.tanh({STEERS})": "should be",
        f"np.clip({STEERS}, -1, 1)[:, None]": "should have shape",
    },
    "nearest_distance": {
        "[min(np.sqrt(sum((row - each) ** 2)) for each in known[::-1]) for row in visited]": None,
        "np.sqrt(np.square(visited[None] - known[:, None]).sum(-1).min(0))": None,
        f"{APART}.min(1)": None,
        f"{APART}.min(1) ** 2": "square root",
        f"{APART}.min(0)": "other axis",
        APART: "keep the smallest",
        f"{APART}.max(1)": "nearest known row",
        f"{APART}.mean(1)": "nearest known row",
        f"{APART}.argmin(1)": "not argmin",
        f"{APART}.min()": "for each visited row",
        f"{APART}[:, 0]": "should be",
        "abs(visited[:, None] - known).sum(-1).min(1)": "summed squares",
        "np.sqrt(np.square(visited[:, None] - known).mean(-1)).min(1)": "summed squares",
        "np.linalg.norm(visited - known.mean(0), axis=1)": "mean of the known rows",
        "np.linalg.norm(visited - known, axis=1)": "ValueError",
    },
    "corrections": {
        "[teacher(observations[t : t + 1])[0] for t in range(len(actions))]": None,
        "teacher(observations)[:-1]": None,
        "np.clip(teacher(observations[:-1]), -1, 1)": None,
        "teacher(observations[: len(actions)])": None,
        "actions": "ask the teacher",
        "teacher(observations)": "one action too many",
        "teacher(observations[1:])": "a step late",
        "teacher(observations[:-1]) - actions": "not its difference",
        "actions - teacher(observations[:-1])": "not its difference",
        "(teacher(observations[:-1]) + actions) / 2": "teacher's alone",
        "teacher(actions)": "not actions",
        "teacher(observations[-1:])": "every step",
        "teacher(observations[:-1])[:, 0]": "the throttle",
        "teacher(observations[:-1])[::-1]": "should be",
        "teacher(observations) - actions": "ValueError",
        "teacher": "array of numbers",
    },
}


def with_answer(source, answer):
    """An exercise's cell with an answer in place of its dots, after an import of what the answer may call."""
    helpers = "backwards, forwards, itertools, softmax, straight, time, timed, tried, won"
    return f"from course_answers import {helpers}\n{source.replace('...', answer)}"


def right_answers(name):
    return [answer for answer, hint in ANSWERS[name].items() if hint is None]

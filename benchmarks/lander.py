"""`python -m benchmarks.lander`: `ppo` on LunarLander-v3, in a real kernel that has first made the env itself."""

import argparse
import json
import sys

import nbclient
import nbformat

THRESHOLD = 200
SETUP = """
import json, time
import gymnasium as gym
import nbrollout as nbr
from benchmarks.learn import HELD_OUT_EPISODES, HELD_OUT_SEED, keras_mlp

gym.make("LunarLander-v3").reset()
"""
TRAINING = """
began = time.monotonic()
with nbr.RolloutPool("LunarLander-v3", nbr.Categorical(keras_mlp(8, 4, {seed})), num_envs=16, seed={seed}) as pool:
    nbr.learn.ppo(pool, total_steps=1_000_000, gamma=0.999, lam=0.98, entropy_coef=0.01, progress=False)
    seconds = time.monotonic() - began
    played = [pool.episodes(HELD_OUT_EPISODES, seed=HELD_OUT_SEED, deterministic=flag) for flag in (False, True)]
print(json.dumps([*(each.returns.mean() for each in played), seconds]))
"""


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.lander", description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    seeds = range(parser.parse_args().seeds)
    sources = [SETUP, *(TRAINING.format(seed=seed) for seed in seeds)]
    notebook = nbclient.execute(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources))))
    print("| seed | sampled | deterministic | seconds |\n|---|---|---|---|")
    missed = False
    for seed, cell in zip(seeds, notebook.cells[1:]):
        figures = json.loads([each.text for each in cell.outputs if each.get("name") == "stdout"][-1])
        missed |= min(figures[:2]) < THRESHOLD
        print(f"| {seed} | " + " | ".join(f"{each:.0f}" for each in figures) + " |")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())

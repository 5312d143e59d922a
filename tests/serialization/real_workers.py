"""Cells and pools for tests that send code to real workers."""

import textwrap

import gymnasium as gym
import numpy as np

import nbrollout as nbr


def cell(code, **values):
    """The namespace of a notebook that has run `code`."""
    namespace = {"__name__": "__main__", "gym": gym, "np": np, "nbr": nbr, **values}
    exec(textwrap.dedent(code), namespace)
    return namespace


def reporting(function):
    """A policy whose extra `seen` is what `function` returns."""
    return cell("def policy(o): return np.zeros(len(o), int), {'seen': [f()] * len(o)}", f=function)["policy"]


def pool_for(function, **options):
    return nbr.RolloutPool("CartPole-v1", reporting(function), num_envs=1, seed=0, progress=False, **options)


def seen(pool):
    return pool.collect(1).extras["seen"][0, 0].tolist()

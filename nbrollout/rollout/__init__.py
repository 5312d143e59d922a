"""Envs, the act/step loop and its results. Nothing here knows which process it runs in."""

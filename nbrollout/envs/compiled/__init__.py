"""Envs that are plain Python classes in the notebook, and that Numba compiles in a pool's workers.

    CompiledEnv ── layout ──▶ a record per env ── compiler ──▶ Program ── check ──▶ CompiledEnvs.step

Only `compiler`, `kernels`, `numba_pass` and `numba_types` import Numba, and only `programs` imports those.
"""

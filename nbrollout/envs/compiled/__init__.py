"""Envs that are plain Python classes in the notebook, and that a pool's workers compile.

    CompiledEnv ── layout ──▶ what it is made of ── translator ──▶ Program ── storage ──▶ a record per env
                                                                      │
                          EnvRecords.step ── a doubt or a new branch ─┴─▶ redo: Python takes that step

Only `compiler` and `translator` deal with machine code, and a worker imports them only to compile.
"""

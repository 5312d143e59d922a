"""`run.keep` and `run.check` inside the `with` block."""

import numpy as np
import pytest

import nbrollout as nbr


def counted(folder, total, *, keeps_at=0, step=1):
    count = np.zeros(1)
    with (
        nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2], seed=0), num_envs=1, backend="inline") as pool,
        nbr.learn.Run("counting", pool, total=total, unit="rows", checkpoint=folder, progress=False) as run,
    ):
        run.check(step=step)
        while run.going:
            if run.done >= keeps_at:
                run.keep(count=count)
                count += step
            run.record()
    return count[0]


def test_what_is_kept_inside_the_block_comes_back_however_late(tmp_path):
    assert counted(tmp_path, 3) == 3
    assert counted(tmp_path, 5) == 5
    assert counted(tmp_path, 6, keeps_at=99) == 0
    assert counted(tmp_path, 9, keeps_at=7) == 7


def test_a_setting_that_is_checked_inside_the_block_belongs_to_the_experiment(tmp_path):
    counted(tmp_path, 3)
    with pytest.raises(ValueError, match="step was 1, and is 2"):
        counted(tmp_path, 5, step=2)
    assert counted(tmp_path, 5) == 5

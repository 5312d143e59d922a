"""A compiled env that is written in the cells of a real kernel."""

import pytest
from support.kernel import IMPORTS, Kernel

pytest.importorskip("numba")
CLASS = """
class Walk(nbr.CompiledEnv):
    observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Discrete(2)
    visits: np.ndarray = np.zeros(600)
    at: int = 0
    def start(self, rng):
        self.at = 0
    def advance(self, action, rng):
        self.at += 1
        self.visits[self.at] += 1
        return prize(), False
    def observe(self, out):
        out[0] = self.at
"""


@pytest.mark.slow
def test_cells_are_compiled_again_when_rerun_and_mistakes_name_their_lines():
    with Kernel() as kernel:
        kernel.run(IMPORTS)
        kernel.run("def prize():\n    return 1.0")
        kernel.run(CLASS.strip())
        kernel.run("pool = nbr.RolloutPool(Walk, num_workers=1)")
        assert kernel.value("pool.compiled, pool.collect(5).rewards.mean().item()") == [True, 1]
        kernel.run("try:\n    pool.collect(700)\nexcept nbr.WorkerError as error:\n    text = str(error)")
        assert "Cell In[3], line 9, in advance\n    self.visits[self.at] += 1" in kernel.value("text")

        kernel.run("def prize():\n    return 2.0")
        kernel.run("pool = nbr.RolloutPool(Walk, num_workers=1)")
        assert kernel.value("pool.compiled, pool.collect(5).rewards.mean().item()") == [True, 2]

        kernel.run("def prize():\n    import time\n    return 3.0")
        said = kernel.run("pool = nbr.RolloutPool(Walk, num_workers=1)").stderr
        assert "runs in Python" in said and "], line 2, in prize\n    import time" in said, said
        assert kernel.value("pool.compiled, pool.collect(5).rewards.mean().item()") == [False, 3]
        assert not kernel.value("'numba' in __import__('sys').modules")

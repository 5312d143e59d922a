"""Pictures whose code would get in the way of the lesson."""

from collections.abc import Callable, Sequence

import matplotlib.pyplot as plt
import numpy as np


def generations(score: Callable[[np.ndarray], np.ndarray], populations: Sequence[np.ndarray], title: str) -> None:
    """Five of a search's populations, over the contours of a score of two weights whose peak is at the origin."""
    axis = np.linspace(-6, 3, 120)
    grid = np.stack(np.meshgrid(axis, axis), -1)
    heights = -np.log1p(-score(grid.reshape(-1, 2))).reshape(grid.shape[:2])
    figure, panels = plt.subplots(1, 5, figsize=(11, 2.8), sharey=True, layout="constrained")
    last = len(populations) - 1
    for panel, number in zip(panels, (0, last // 8, last // 4, last // 2, last)):
        panel.contourf(axis, axis, heights, 12, cmap="Greys_r", alpha=0.5)
        panel.plot(*np.transpose(populations[number]), ".", color="C0", markersize=4, label="candidates")
        panel.plot(0, 0, "*", color="C1", markersize=11, zorder=1.5, label="peak")
        panel.set(title=f"generation {number}", xlabel="weight 1", xlim=(-6, 3), ylim=(-6, 3), aspect="equal")
    panels[0].set_ylabel("weight 2")
    panels[0].legend(loc="upper left", fontsize="small")
    figure.suptitle(title)
    plt.show()

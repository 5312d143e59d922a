"""Pictures whose code would get in the way of the lesson."""

from collections.abc import Callable, Mapping, Sequence

import matplotlib.pyplot as plt
import numpy as np

import nbrollout as nbr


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


def cliff(q: np.ndarray) -> None:
    """CliffWalking's squares, each with its highest value as a colour and its greedy action as an arrow."""
    values = np.ma.masked_array(q.max(1), np.isin(np.arange(48), range(37, 48))).reshape(4, 12)
    figure, panel = plt.subplots(figsize=(8, 2.8), layout="constrained")
    figure.colorbar(panel.imshow(values, cmap="Blues_r", vmin=1.6 * values.min()), label="value", shrink=0.8)
    for state in range(37):
        panel.text(state % 12, state // 12, "↑→↓←"[q[state].argmax()], ha="center", va="center", fontsize=14)
    panel.text(5.5, 3, "the cliff", ha="center", va="center")
    panel.text(11, 3, "goal", ha="center", va="center")
    panel.set(xticks=[0], xticklabels=["start"], yticks=[])
    plt.show()


def positions(boards: Sequence[np.ndarray], chances: Sequence[np.ndarray], titles: Sequence[str]) -> None:
    """Tic-tac-toe boards, with X for the player to move, and the chance of each move on its square."""
    _, panels = plt.subplots(1, len(boards), figsize=(2.6 * len(boards), 2.8), layout="constrained", squeeze=False)
    for panel, board, chance, title in zip(panels[0], boards, chances, titles):
        panel.pcolormesh(np.reshape(chance, (3, 3)), cmap="Blues", vmin=0, vmax=1.5, edgecolors="grey")
        for number, (mark, share) in enumerate(zip(np.ravel(board), chance)):
            lines = ["X" if mark > 0 else "O"] * bool(mark) + [f"{share:.0%}"] * bool(share or not mark)
            panel.text(number % 3 + 0.5, number // 3 + 0.5, "\n".join(lines), ha="center", va="center", fontsize=13)
        panel.set(title=title, xticks=[], yticks=[], ylim=(3, 0), aspect="equal")
    plt.show()


def drives(by_driver: Mapping[str, nbr.Episodes]) -> None:
    """For each driver of lab 9, the car's offset in each episode, with a cross where it left the road."""
    size = (1 + 2.8 * len(by_driver), 3)
    _, panels = plt.subplots(1, len(by_driver), figsize=size, sharey=True, layout="constrained", squeeze=False)
    for panel, (name, episodes) in zip(panels[0], by_driver.items()):
        panel.axhspan(-1, 1, color="grey", alpha=0.15)
        for episode in episodes:
            offsets = episode.observations[:, 0]
            panel.plot(offsets, color="C0", linewidth=0.8)
            if episode.terminated:
                panel.plot(len(episode), offsets[-1], "x", color="C1")
        off_road = sum(episode.terminated for episode in episodes)
        title = f"{name}: mean return {episodes.returns.mean():.0f}\n{off_road} of {len(episodes)} left the road"
        panel.set(xlabel="step", xlim=(0, 200), ylim=(-1.2, 1.2))
        panel.set_title(title, fontsize="medium")
    panels[0, 0].set_ylabel("offset from the middle")
    plt.show()

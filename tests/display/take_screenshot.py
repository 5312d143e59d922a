"""Makes docs/images/dashboard.png from a real training run: PYTHONPATH=tests python tests/display/take_screenshot.py"""

import io
import tempfile
from pathlib import Path

from PIL import Image
from support.browser import running_chromium, running_lab

TARGET = Path(__file__).parents[2] / "docs" / "images" / "dashboard.png"
MAKE_POOL = """
    import keras, numpy as np, nbrollout as nbr

    keras.utils.set_random_seed(0)
    actor = keras.Sequential([keras.Input((4,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(2)])
    actor.compile(keras.optimizers.Adam(2e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    pool = nbr.RolloutPool("CartPole-v1", nbr.Categorical(actor), num_envs=32, num_workers=4, seed=0)
"""
TRAIN = """
    for update in range(10_000):
        batch = pool.collect(512)
        zeros = np.zeros_like(batch.rewards)
        returns = nbr.gae(batch.rewards, zeros, zeros, batch.terminated, batch.truncated, lam=1.0)
        advantages = ((returns - returns.mean()) / returns.std()).ravel()
        actor.train_on_batch(batch.observations.reshape(-1, 4), batch.actions.ravel(), advantages)
        if update == 150:
            print("trained", flush=True)
"""


def main():
    with tempfile.TemporaryDirectory() as home, running_chromium() as browser, running_lab(browser, Path(home)) as lab:
        notebook = lab.create("demo.ipynb", width=1180, height=1400, scale=2)
        notebook.run(MAKE_POOL)
        shown, training = notebook.run("pool"), notebook.start(TRAIN)
        notebook.output(training).get_by_text("trained", exact=True).wait_for(timeout=400_000)
        dashboard = notebook.output(shown)
        dashboard.get_by_text("4 running").wait_for()
        # Each frame replaces the element, so it is found and measured in one step.
        box = dashboard.evaluate("output => output.querySelector('.nbr-root').getBoundingClientRect().toJSON()")
        clip = {"x": box["x"] - 10, "y": box["y"], "width": box["width"] + 20, "height": box["height"] + 4}
        picture = Image.open(io.BytesIO(notebook.page.screenshot(clip=clip))).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=1).save(TARGET, optimize=True)


if __name__ == "__main__":
    main()

"""Writes a run's rows for TensorBoard."""

import math
import os
from typing import Any

from nbrollout.errors import warn
from nbrollout.learn.run.checkpoints import writable_folder


class TensorBoardLog:
    """A learner's `tensorboard=`. Each column is a scalar, and the steps or generations are the x axis."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        if not isinstance(folder, str | os.PathLike):
            raise TypeError(f'tensorboard must be a folder, such as "logs/run1"; not {folder!r:.80}.')
        self._folder = writable_folder("tensorboard", folder)
        self._writer: Any = None

    def open(self) -> None:
        import tensorflow as tf

        self._writer = tf.summary.create_file_writer(str(self._folder))

    def write(self, row: dict[str, Any], step: int) -> None:
        if self._writer is None:
            return
        import tensorflow as tf

        # This is what `tf.summary.scalar` writes, but that function needs the tensorboard package in the kernel.
        metadata = tf.compat.v1.SummaryMetadata(plugin_data={"plugin_name": "scalars"})
        try:
            with self._writer.as_default():
                for name, value in row.items():
                    if not (isinstance(value, str) or math.isnan(value)):
                        tf.summary.write(str(name), tf.constant(value, tf.float32), step, metadata)
            self._writer.flush()
        except tf.errors.OpError as error:
            self._writer = None
            warn(f"Couldn't write to tensorboard=, so the run goes on without it: {error.message}")

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

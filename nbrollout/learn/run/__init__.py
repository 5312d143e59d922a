"""`Run`, which every learner shares: its history, checkpoints, evaluation and logs."""

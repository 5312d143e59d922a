"""`learn.start`: runs a learner on a thread of its own, while the notebook's cells go on."""

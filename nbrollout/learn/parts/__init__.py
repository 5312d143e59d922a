"""The parts from which learners are built: gradient steps, optimizers, critics and the replay buffer."""

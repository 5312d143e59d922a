"""A stepper for each kind of env. Each writes what its envs return into the buffer."""

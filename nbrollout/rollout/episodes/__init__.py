"""Whole episodes, for `episodes` and `evaluate`: their runner, its copies of the envs, records and frames."""

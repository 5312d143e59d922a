"""What the vector envs share: groups of envs in workers that all take one step when the caller says so."""

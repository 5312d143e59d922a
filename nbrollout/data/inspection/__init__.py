"""What `Episode.inspect` shows of each step. `display/player/` draws it."""

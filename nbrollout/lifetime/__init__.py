"""What owns workers, and ends them when their cell is run again."""

"""The entry point of every worker process, and the serve loop that every backend runs."""

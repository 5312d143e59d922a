"""The basics that every layer uses: spaces as flat arrays, checks of arguments, tasks, and the workers' status."""

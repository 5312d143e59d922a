"""What runs in a worker: the entry point of its process, and the request loop that every backend uses."""

"""`play`, with which a person plays an env. The env runs in a worker, and the browser keeps the clock."""

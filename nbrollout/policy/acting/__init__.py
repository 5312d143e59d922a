"""What chooses actions, in a worker and for `policy(observation)` alike."""

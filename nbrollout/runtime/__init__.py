"""Starts, talks to, watches and stops workers. Knows nothing of reinforcement learning."""

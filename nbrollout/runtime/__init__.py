"""Starts, talks to, watches and stops workers. It knows nothing of what their tasks do."""

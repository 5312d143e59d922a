"""Starts, talks to, watches and stops workers, from the notebook. It knows nothing of what their tasks do."""

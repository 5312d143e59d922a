"""The container of every saved file, and spaces as plain records."""

"""Plain values as safe text, tables and animations. Results and the dashboard both use these."""

"""`sweep`: trains with every combination of some settings, in parallel, and compares them."""

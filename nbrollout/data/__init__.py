"""The results that a pool gives, and what can be done with them."""

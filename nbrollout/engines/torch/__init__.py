"""PyTorch modules: finding how to call them, following their changes, exporting them, and their losses."""

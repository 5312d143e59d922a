"""All that depends on the operating system, on signals or on IPython. Runs in the notebook and in workers."""

"""The heads, which say how a network's output becomes an action. Each is one file; the other files are what they share.

`definition` says what a head must provide, and `base` adds the public methods. A worker imports the file of its own
head for the sampler in it, so these files import what only the notebook needs inside their functions.
"""

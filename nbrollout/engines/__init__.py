"""The engines, each of which handles one kind of network. `base` is their protocol, and `registry` lists them."""

"""Memory for machine code that loads whole vectors."""

import numpy as np

_CACHE_LINE = 64


def aligned_zeros(count: int) -> np.ndarray:
    """Floats that begin at a cache line. A vector that lies across two lines takes twice as long to load."""
    memory = np.zeros(count + _CACHE_LINE // 4, np.float32)
    bytes_to_next_line = -memory.__array_interface__["data"][0] % _CACHE_LINE
    return memory[bytes_to_next_line // 4 :][:count]

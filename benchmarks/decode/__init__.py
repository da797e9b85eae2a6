"""Decoding: the time of a step, the size of the cache, and the error after many steps."""

"""The Numba executor. It also computes the taps and coordinates that the other executors use."""

"""Both passes of a CPU step as compiled kernels and matmuls, replayed on fixed buffers."""

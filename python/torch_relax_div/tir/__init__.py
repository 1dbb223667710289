"""Building blocks for TIR kernels, shared by the converters and the pipelines."""

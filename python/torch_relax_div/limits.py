"""A bound on which the compiler and the runtime agree."""

# A float up to this size is tame: no dot product of tame vectors comes near an overflow.
TAME = 2.0**50

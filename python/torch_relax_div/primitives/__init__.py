"""Eager's meaning for Relax's operators. Importing this registers the lowerings with TVM.

They apply only to functions that carry the mark, and `LegalizeOps` calls them in any pipeline.
"""

from . import arithmetic as arithmetic
from . import attention as attention
from . import casts as casts
from . import checks as checks
from . import cuda as cuda
from . import division as division
from . import fourier as fourier
from . import functions as functions
from . import mixed_precision as mixed_precision
from . import movement as movement
from . import norm as norm
from . import pooling as pooling
from . import products as products
from . import recurrence as recurrence
from . import reduction as reduction

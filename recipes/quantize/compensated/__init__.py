"""Round a whole encoder as coarsely as its outputs allow, to codes that are cheap to store once entropy coded."""

from recipes.quantize.compensated.gptq import gptq
from recipes.quantize.compensated.mending import mend
from recipes.quantize.compensated.rounder import Rounder, round_plainly

__all__ = ["Rounder", "gptq", "mend", "round_plainly"]

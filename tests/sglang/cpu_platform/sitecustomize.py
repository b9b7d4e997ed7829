"""Lets PyPI's torchvision, a CUDA build that SGLang imports, load beside a CPU torch."""

import sys
from types import ModuleType

# Only this module needs torchvision's compiled operators at import.
_NEEDS_OPERATORS = "torchvision._meta_registrations"
sys.modules[_NEEDS_OPERATORS] = ModuleType(_NEEDS_OPERATORS)

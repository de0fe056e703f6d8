"""`moesaic.patch` for Hugging Face transformers."""

from . import _old_pickles  # noqa: F401 (importing it registers the names that those pickles use)
from ._interface import register
from ._patching import PatchReport, patch, unpatch

__all__ = ["PatchReport", "patch", "register", "unpatch"]

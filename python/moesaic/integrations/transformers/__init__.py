"""`moesaic.patch` for Hugging Face transformers."""

from ._patch import PatchReport, patch

__all__ = ["PatchReport", "patch"]

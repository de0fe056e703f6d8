"""Fast, batch-invariant kernels for what lies between the matrix products of a mixture-of-experts model."""

from moesaic._log_probs import log_probs, log_probs_and_entropy
from moesaic._losses import balance_loss, z_loss
from moesaic._mhc import mhc_head, mhc_post, mhc_post_pre, mhc_pre
from moesaic._quantize import dequantize, quantize, swiglu, swiglu_quantize
from moesaic._routing import DispatchPlan, combine, dispatch, plan_dispatch, route, update_bias

# These build on the functions above.
# isort: split
from moesaic import compat, nn, reference
from moesaic.integrations.transformers import patch

__version__ = "0.1.0"

__all__ = [
    "DispatchPlan",
    "balance_loss",
    "combine",
    "compat",
    "dequantize",
    "dispatch",
    "log_probs",
    "log_probs_and_entropy",
    "mhc_head",
    "mhc_post",
    "mhc_post_pre",
    "mhc_pre",
    "nn",
    "patch",
    "plan_dispatch",
    "quantize",
    "reference",
    "route",
    "swiglu",
    "swiglu_quantize",
    "update_bias",
    "z_loss",
]

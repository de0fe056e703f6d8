"""Fast, batch-invariant kernels for what lies between the matrix products of a mixture-of-experts model."""

from moesaic import compat, nn, reference
from moesaic._ops import (
    DispatchPlan,
    balance_loss,
    combine,
    dequantize,
    dispatch,
    dispatch_weights,
    log_probs,
    log_probs_and_entropy,
    mhc_coefficients,
    mhc_head,
    mhc_post,
    mhc_post_collapse,
    mhc_post_pre,
    mhc_pre,
    plan_dispatch,
    quantize,
    route,
    swiglu,
    swiglu_quantize,
    update_bias,
    z_loss,
)
from moesaic.integrations.transformers import patch, unpatch

__version__ = "0.2.0.dev0"

__all__ = [
    "DispatchPlan",
    "balance_loss",
    "combine",
    "compat",
    "dequantize",
    "dispatch",
    "dispatch_weights",
    "log_probs",
    "log_probs_and_entropy",
    "mhc_coefficients",
    "mhc_head",
    "mhc_post",
    "mhc_post_collapse",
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
    "unpatch",
    "update_bias",
    "z_loss",
]

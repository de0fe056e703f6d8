"""Plain-PyTorch versions of every operation: the contract, written as code.

Each function has the name and arguments of its kernel, less `group`, `vocab_start` and `out`. It computes in
float64 when given float64 and in fp32 otherwise, and is differentiable by autograd. Only `grouped_linear` and
`experts` wait for the device. Arguments are not validated.
"""

from moesaic.reference._experts import experts, grouped_linear, linear, rms_norm
from moesaic.reference._log_probs import linear_log_probs, log_probs, log_probs_and_entropy, sample
from moesaic.reference._losses import balance_loss, z_loss
from moesaic.reference._mhc import (
    mhc_coefficients,
    mhc_head,
    mhc_post,
    mhc_post_collapse,
    mhc_post_pre,
    mhc_pre,
)
from moesaic.reference._quantize import dequantize, quantize, quantize_weight, swiglu, swiglu_quantize
from moesaic.reference._routing import combine, dispatch, dispatch_weights, plan_dispatch, route, update_bias

__all__ = [
    "balance_loss",
    "combine",
    "dequantize",
    "dispatch",
    "dispatch_weights",
    "experts",
    "grouped_linear",
    "linear",
    "linear_log_probs",
    "log_probs",
    "log_probs_and_entropy",
    "mhc_coefficients",
    "mhc_head",
    "mhc_post",
    "mhc_post_collapse",
    "mhc_post_pre",
    "mhc_pre",
    "plan_dispatch",
    "quantize",
    "quantize_weight",
    "rms_norm",
    "route",
    "sample",
    "swiglu",
    "swiglu_quantize",
    "update_bias",
    "z_loss",
]

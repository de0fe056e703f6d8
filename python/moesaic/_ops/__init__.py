"""The public operations, a module for each family."""

from moesaic._ops.gemm import experts, grouped_linear, linear
from moesaic._ops.head import linear_log_probs
from moesaic._ops.losses import balance_loss, z_loss
from moesaic._ops.mhc import mhc_coefficients, mhc_head, mhc_post, mhc_post_collapse, mhc_post_pre, mhc_pre
from moesaic._ops.norm import rms_norm
from moesaic._ops.quantization import dequantize, quantize, swiglu, swiglu_quantize
from moesaic._ops.routing import (
    DispatchPlan,
    combine,
    dispatch,
    dispatch_weights,
    plan_dispatch,
    route,
    update_bias,
)
from moesaic._ops.sampling import sample
from moesaic._ops.vocab import log_probs, log_probs_and_entropy
from moesaic._ops.weights import QuantizedWeight, quantize_weight

__all__ = [
    "DispatchPlan",
    "QuantizedWeight",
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

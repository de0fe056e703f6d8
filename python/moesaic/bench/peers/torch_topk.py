"""PyTorch at its best for a top-k filter. The baseline masks the whole row instead, as trainers do."""

from functools import partial

import torch

from . import _top_k_first
from .peer import Form, Peer

PEER = Peer("torch.topk", "torch", (Form("log_probs", partial(_top_k_first.bind, torch.topk)),))

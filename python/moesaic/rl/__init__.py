"""Sampling for reinforcement learning, with the bits that training will compute."""

from ._difference import first_difference
from ._rollout import Rollout, rollout

__all__ = ["Rollout", "first_difference", "rollout"]

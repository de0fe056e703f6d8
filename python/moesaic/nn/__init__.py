"""Modules that hold the parameters of the operations."""

from ._hyper_connections import HyperConnection, HyperHead, Streams
from ._moe import MoE
from ._router import Router

__all__ = ["HyperConnection", "HyperHead", "MoE", "Router", "Streams"]

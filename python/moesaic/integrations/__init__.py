"""Adapters to other libraries. Only `trl` imports its library before it is called."""

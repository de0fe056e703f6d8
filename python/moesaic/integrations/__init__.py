"""Adapters to other libraries. None imports its library before it is called."""

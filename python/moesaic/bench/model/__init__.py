"""`moesaic bench model`: steps of a whole transformers model, with and without moesaic.

`shapes` has the models and their sizes, `variants` the ways to run them, and `steps` what is timed. `runner`
measures each variant in a process of its own, and `table` shows the figures.
"""

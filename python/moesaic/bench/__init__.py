"""The benchmark behind `moesaic bench`. Only that command and `bench.vocab_parallel` are public.

`families` describes what to run, `catalog` chooses among it, `runner` checks and times each case, and
`report` shows the `results`. `model` times whole models instead.
"""

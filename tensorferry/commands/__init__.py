"""One module for each command of the CLI.

A module's docstring is its help. It has `options(add)`, `run(**options)` and `show(result)`, and may have
`failed(result)`, which makes the exit status 1. None may import the engine before `run` is called.
"""

"""A function for the pool's worker to call."""

import os


def tell_the_token(*_):
    raise AssertionError(f"<b>{os.environ['HF_TOKEN']}</b> was refused")

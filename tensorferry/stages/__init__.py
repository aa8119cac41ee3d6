"""The verbs. Each has a Python function, and those that a pool can run also have a JSON request."""

"""Programs that serve a model without its code."""

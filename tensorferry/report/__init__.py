"""One page about a checkpoint, and about what a stage did to make it."""

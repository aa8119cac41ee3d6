"""Pipelines: the sensor, the triggers, the gate, the pointer, pruning and the example DAGs."""

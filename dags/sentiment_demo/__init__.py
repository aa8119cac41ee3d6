"""A small text classifier, for the example DAG that exports a SavedModel."""

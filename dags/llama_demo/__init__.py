"""The model, the training loop and the checks behind the example DAG."""

"""Google Cloud Storage. Only `client` and `faults` import Google's libraries, and they are imported on first use."""

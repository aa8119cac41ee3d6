"""Google Cloud Storage for the tests: an emulator, a proxy that adds what it lacks, and fixtures over both."""

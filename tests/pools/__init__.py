"""The servers that the pools are tested against."""

"""Bytes and commits."""

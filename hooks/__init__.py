"""Airflow hooks."""

from tensorferry.hooks.accelerator_pool import AcceleratorPoolHook

__all__ = ["AcceleratorPoolHook"]

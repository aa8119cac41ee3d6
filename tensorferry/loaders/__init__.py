"""From a checkpoint to arrays on devices."""

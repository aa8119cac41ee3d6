"""Model layouts. Hugging Face is the hub: each other layout has one table per family, which serves both directions."""

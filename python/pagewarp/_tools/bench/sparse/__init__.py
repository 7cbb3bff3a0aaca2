"""Latent attention over the keys that each row has selected, as in DeepSeek V3.2 and V4."""

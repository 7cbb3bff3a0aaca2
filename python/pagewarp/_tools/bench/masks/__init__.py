"""Attention under a custom mask, forward and backward."""

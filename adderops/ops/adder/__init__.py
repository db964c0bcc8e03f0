"""Adder convolution: its raw, centred, fused and quantized forms, and the functions that reduce to it."""

"""The Ghost operator, and the 1x1 products and gates around it."""

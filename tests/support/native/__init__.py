"""Builds of the native libraries that Python cannot load itself, and the means to call them."""

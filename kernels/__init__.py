"""Triton kernels, installed as adderops.kernels. They import nothing else of adderops."""

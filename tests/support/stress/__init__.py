"""Seeded random calls of every CPU kernel family against float64 formulas. run_stress.py is the command."""

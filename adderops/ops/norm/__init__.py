"""The batch norm, and what makes torch's norms right after an adder layer."""

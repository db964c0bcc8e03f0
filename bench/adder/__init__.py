"""What the adder suites share: shapes, the other ways to compute an adder layer, and the machine's limits."""

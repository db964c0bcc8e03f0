"""What `adderops train` and `adderops eval` run. It needs the `train` extra."""

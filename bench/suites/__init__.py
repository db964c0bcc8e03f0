"""Each module here is a suite: a docstring, and `run(session)`, which takes a `bench.session.Session`."""

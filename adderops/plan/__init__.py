"""A network as data: typed steps over numbered values, and the passes that rewrite them."""

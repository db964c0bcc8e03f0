"""Reading users' files, and telling which kind and form of layer saved them."""

"""Each operator once: its checks, its results, its torch.library registration and its autograd."""

"""The PyTorch front end: the torch.compile back end, and matmul and conv2d as operators. Only it imports `torch`."""

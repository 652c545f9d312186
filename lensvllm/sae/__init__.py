"""Sparse autoencoders and transcoders: from the libraries' objects to plain tensors."""

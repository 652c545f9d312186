"""Finding a model's sites, and proving them by the numbers of one real forward pass."""

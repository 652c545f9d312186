"""How a worker learns its model, from one real forward pass."""

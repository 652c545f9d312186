"""``capture`` and its kin: from arguments to a plan, and from spools to the store."""

"""Where two traces differ."""

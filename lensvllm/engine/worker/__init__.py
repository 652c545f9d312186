"""What runs inside a worker: following its steps, tapping, changing and recording."""

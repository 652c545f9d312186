"""What each engine step cost."""

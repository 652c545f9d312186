"""The ways to make taps fire inside the model. ``interface.py`` says what each must do."""

"""``compile_taps``: recording and steering at the speed of the compiled engine."""

"""What the tests are built with: real engines, tiny checkpoints and CPU shims."""

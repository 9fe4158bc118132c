"""The kernel for Intel's Advanced Matrix Extensions, which multiply tiles of bf16."""

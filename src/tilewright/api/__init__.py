"""The public calls, and the classes that they return."""

"""A mapping run for its values and for its time. Nothing that makes a mapping imports this."""

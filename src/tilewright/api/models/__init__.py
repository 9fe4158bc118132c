"""What both front ends share once they have a graph: its plan, and running it."""

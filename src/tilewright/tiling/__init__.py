"""What is computed, the values that schedules are made of, and the search among schedules."""

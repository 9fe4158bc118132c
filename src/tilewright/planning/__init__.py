"""From an op and a machine to a schedule: choices, prices, the search, and what a back end answers."""

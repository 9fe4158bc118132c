"""Tile programs (`program`, `lang`, `passes`, `pipeline`), what schedules are made of (`parts`), and routines.

Routines are for machines with scratchpads, and are both printed and simulated.
A back end defines its instructions (`values.instruction`), writes routines with them (`routine.Writer`), prints
those (`cpp`), and runs them (`interpreter`) as actors of an `engine`, over checked `memory`.
"""

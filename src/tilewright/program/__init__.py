"""Programs for machines with scratchpads: one tree of loops and calls, which is both printed and simulated.

A back end defines its instructions (`values.instruction`), writes routines with them (`routine.Writer`), prints
those (`cpp`), and runs them (`interpreter`) as actors of an `engine`, over checked `memory`.
"""

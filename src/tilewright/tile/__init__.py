"""What schedules are made of (`parts`), and programs for machines with scratchpads, which are printed and simulated.

A back end defines its instructions (`values.instruction`), writes routines with them (`routine.Writer`), prints
those (`cpp`), and runs them (`interpreter`) as actors of an `engine`, over checked `memory`.
"""

"""The constants of `random(key, counter)`: MurmurHash3's 32-bit finaliser, with half of the key before each round.

x starts as the counter times GAMMA, which breaks up the patterns of consecutive numbers. A round adds its half to x,
and turns that into (x ^ x >> shift) · multiplier. The finaliser's last step is left out, as it changes only low bits.
For each key, the counters are permuted.
"""

GAMMA = 0x9E3779B9
ROUNDS = (16, 0x85EBCA6B), (13, 0xC2B2AE35)

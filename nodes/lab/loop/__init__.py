"""The loop that turns trio, the clock that it moves, and the detector of stalls."""

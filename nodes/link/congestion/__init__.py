"""Congestion control: the algorithms that set a QP's rate on a timed network."""

"""The files that an exploration leaves."""

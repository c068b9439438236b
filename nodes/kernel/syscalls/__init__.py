"""The table of the system calls that we play, and those that both clocks share."""

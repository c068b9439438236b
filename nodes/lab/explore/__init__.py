"""Runs a scenario under many faults in virtual time, and shrinks what fails."""

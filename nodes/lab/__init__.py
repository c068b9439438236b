"""Scenarios, and running them as processes or in virtual time.

Import `nodes.lab.run` for `run_scenario` and `nodes.lab.scenario` for `load_scenario`.
"""

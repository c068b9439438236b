"""The checks of how a program uses the verbs, which every run has."""

"""Commands in real time, where Linux schedules their threads."""

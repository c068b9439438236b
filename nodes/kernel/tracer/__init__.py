"""Virtual time for commands: the lab traces their threads, and lets one run at a time."""

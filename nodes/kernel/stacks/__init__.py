"""Where a command's threads stand, and what they did to get there."""

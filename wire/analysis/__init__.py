"""From a capture to its connections, findings and ladder."""

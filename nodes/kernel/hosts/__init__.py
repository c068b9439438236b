"""What makes a node a host of its own to a program: its files, name, interfaces and ssh."""

"""How a command starts in virtual time: by exec, or as a fork of what an earlier run started."""

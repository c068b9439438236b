pytest_plugins = ["nodes.lab.plugin"]

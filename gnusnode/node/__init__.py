"""The daemon: it reads the settings, then builds, connects and reloads the other packages."""

"""The trained networks behind the neural drafters: their files, their running, their trial."""

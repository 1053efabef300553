"""From Python arguments to a running kernel: checking them, binding them, and the two ways into a CPU kernel."""

"""From an artifact to code that can run: executable memory, and the runtime with its threads."""

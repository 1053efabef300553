"""From a config and a target to an artifact: the recipe that names it, and the compiler that builds it."""

"""A recurrent layer: `layer` has the loops and the cells, and `gates` the two products."""

"""The kernels of classical models: ensembles of trees, sorted tables, and the probabilities of SVMs."""

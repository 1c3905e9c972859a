"""A traced call: from its arguments to a graph's inputs, and from the outputs to its results."""

"""The primitives of linear algebra. Their inputs are stacks of matrices, of a dtype that LAPACK has."""

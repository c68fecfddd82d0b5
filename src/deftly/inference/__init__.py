"""Opens any policy and runs it: compiled or eager, steered or constrained."""

"""Accuracy studies: the generation of test matrices, and sweeps over precisions and refinement methods."""

"""Readers and writers of the file formats: arrays here, delimited text in `text`, solvers in `saved`."""

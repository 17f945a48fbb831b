"""A solver in a file. docs/saving.md defines the format."""

"""The systems that `tcsolve check` solves, and the verdict of the host on each."""

"""What `tcsolve tune` measures. This is the only part of the package in which a timer decides."""

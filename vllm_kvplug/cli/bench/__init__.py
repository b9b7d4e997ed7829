"""`kvplug bench`: each command, and the measurement behind it."""

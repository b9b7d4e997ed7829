"""What `kvplug bench copy` measures."""

"""Settings, and the addresses, URLs and files that users write them in."""

"""The rules that read a family's caches from its config. Each returns fields of a `Model`."""

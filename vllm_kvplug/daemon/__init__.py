"""The pool process: `kvplug serve`."""

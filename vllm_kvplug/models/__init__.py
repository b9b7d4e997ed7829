"""Models' cache shapes and sizes, and trace replay. Imports no engine and no torch."""

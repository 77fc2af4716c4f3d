"""Analysis, export and the demo. Only the command line imports this package."""

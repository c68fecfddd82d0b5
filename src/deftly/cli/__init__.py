"""The command line: parses arguments, calls the Python interface, and prints the result."""

"""The test suite. It starts the servers that it needs."""

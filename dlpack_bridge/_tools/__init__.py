"""The command line. It judges the library, and so uses only the public API."""

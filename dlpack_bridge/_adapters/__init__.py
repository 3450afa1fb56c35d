"""The base, the registry, and a module per framework, which imports it only on first use."""

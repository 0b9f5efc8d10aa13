"""The command-line interface: option parsing, settings and exit codes."""

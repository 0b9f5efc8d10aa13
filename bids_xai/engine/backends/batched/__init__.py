"""The batched backend, which runs each stage once for many patches."""

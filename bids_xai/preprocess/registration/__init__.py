"""Registration to the template."""
